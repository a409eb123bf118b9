#include "checks/compare/error_map.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#if __has_include(<xtensor/core/xmath.hpp>)  // xtensor 0.26 moved its headers.
#include <xtensor/containers/xadapt.hpp>
#include <xtensor/core/xmath.hpp>
#else
#include <xtensor/xadapt.hpp>
#include <xtensor/xmath.hpp>
#endif

#include "checks/compare/values.h"

namespace gradaudit {
namespace {

constexpr std::size_t kWorstKept = 5;
constexpr std::int64_t kMostBins = 64;
constexpr std::int64_t kMostTileRows = 16;
constexpr std::int64_t kMostTileColumns = 32;

// Stands for a difference that has no size, or whose square is too small for a double.
constexpr double kTrace = 1e-300;

std::int64_t parts(std::int64_t whole, std::int64_t part) {
  return (whole + part - 1) / part;
}

Shape unravel(std::size_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = static_cast<std::int64_t>(flat % shape[axis]);
    flat /= shape[axis];
  }
  return index;
}

// `squares` are those of the differences over `unit`.
AxisError along_axis(const std::vector<double>& squares, double unit, const Shape& shape,
                     std::size_t axis) {
  const auto outer = static_cast<std::size_t>(element_count(std::span(shape).first(axis)));
  const auto inner = static_cast<std::size_t>(element_count(std::span(shape).subspan(axis + 1)));
  const auto cube = xt::adapt(squares, std::array{outer, std::size_t(shape[axis]), inner});
  const auto sums = xt::eval(xt::sum(cube, {0, 2}, xt::evaluation_strategy::immediate));

  AxisError result;
  result.size = shape[axis];
  result.bin = parts(result.size, kMostBins);
  result.error.resize(parts(result.size, result.bin));
  for (std::int64_t i = 0; i < result.size; ++i) {
    if (sums(i) == 0) continue;
    if (result.affected++ == 0) result.first = i;
    result.last = i;
    result.error[i / result.bin] += sums(i);
  }
  for (double& error : result.error) error = std::sqrt(error) * unit;
  return result;
}

ErrorTiles empty_tiles(std::int64_t rows, std::int64_t columns) {
  ErrorTiles tiles{parts(rows, kMostTileRows), parts(columns, kMostTileColumns)};
  tiles.error.assign(parts(rows, tiles.rows), std::vector<double>(parts(columns, tiles.columns)));
  return tiles;
}

// Sums the squares of differences in one pass, as a tensor may have a billion elements.
class Tally {
 public:
  Tally(Shape shape, double unit)
      : shape_(std::move(shape)),
        unit_(unit),
        columns_(shape_.empty() ? 1 : shape_.back()),
        rows_(element_count(shape_) / std::ssize(columns_)),
        map_{.elements = element_count(shape_),
             .tiles = empty_tiles(std::ssize(rows_), std::ssize(columns_))} {}

  // Scalars from `first` on, which lie in one row of one tile.
  void add(std::int64_t first, std::span<const double> left, std::span<const double> right) {
    const std::int64_t row = first / std::ssize(columns_);
    const std::int64_t column = first % std::ssize(columns_);
    double& tile = map_.tiles.error[row / map_.tiles.rows][column / map_.tiles.columns];
    double sum = 0;
    std::int64_t differing = 0;
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (same_value(left[i], right[i])) continue;
      ++differing;
      const double gap = std::fabs(right[i] - left[i]);
      const bool has_size = gap < INFINITY;
      const double square = has_size ? std::max((gap / unit_) * (gap / unit_), kTrace) : kTrace;
      sum += square;
      columns_[column + i] += square;
      if (!has_size) tile = INFINITY;
      if (!(gap <= least_kept_)) keep(has_size ? gap : INFINITY, first + i, left[i], right[i]);
    }
    map_.differing += differing;
    rows_[row] += sum;
    tile += sum;
  }

  // How many scalars from `first` on may be added at once.
  [[nodiscard]] std::int64_t run_from(std::int64_t first) const {
    const std::int64_t column = first % std::ssize(columns_);
    return std::min(map_.tiles.columns - column % map_.tiles.columns,
                    std::ssize(columns_) - column);
  }

  ErrorMap finish() && {
    if (map_.differing == 0) return {.elements = map_.elements};
    for (const auto& [size, element] : worst_) map_.worst.push_back(element);
    for (std::vector<double>& row : map_.tiles.error) {
      for (double& error : row) error = std::sqrt(error) * unit_;
    }
    if (shape_.empty()) return std::move(map_);
    const Shape of_rows(shape_.begin(), shape_.end() - 1);
    for (std::size_t axis = 0; axis < of_rows.size(); ++axis)
      map_.axes.push_back(along_axis(rows_, unit_, of_rows, axis));
    map_.axes.push_back(along_axis(columns_, unit_, {shape_.back()}, 0));
    return std::move(map_);
  }

 private:
  void keep(double size, std::size_t index, double left, double right) {
    if (size <= least_kept_) return;
    if (worst_.size() == kWorstKept) worst_.erase(std::prev(worst_.end()));
    worst_.emplace(size, ElementError{unravel(index, shape_), left, right});
    if (worst_.size() == kWorstKept) least_kept_ = worst_.rbegin()->first;
  }

  Shape shape_;
  double unit_;
  std::vector<double> columns_;
  std::vector<double> rows_;
  ErrorMap map_;
  std::multimap<double, ElementError, std::greater<>> worst_;
  double least_kept_ = -1;
};

}  // namespace

ErrorMap map_errors(const Record& reference, const Record& candidate) {
  constexpr std::int64_t kBlock = 1024;
  Shape shape = reference.shape;
  if (info(reference.dtype).scalars > 1) shape.push_back(info(reference.dtype).scalars);
  const std::int64_t total = element_count(shape);
  if (total == 0) return {};
  // A power of two, so that dividing by it rounds nothing.
  const double largest = std::max(reference.fingerprint.largest, candidate.fingerprint.largest);
  Tally tally(std::move(shape), largest > 0 ? std::ldexp(1, std::ilogb(largest)) : 1);
  std::array<double, kBlock> left{};
  std::array<double, kBlock> right{};
  const Values expected(reference);
  const Values got(candidate);
  for (std::int64_t first = 0, count = 0; first < total; first += count) {
    count = std::min(kBlock, tally.run_from(first));
    expected.decode(first, std::span(left).first(count));
    got.decode(first, std::span(right).first(count));
    tally.add(first, std::span(left).first(count), std::span(right).first(count));
  }
  return std::move(tally).finish();
}

}  // namespace gradaudit
