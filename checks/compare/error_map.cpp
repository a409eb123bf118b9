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

// Stands for a difference that has no size, or whose square is too small for a float.
constexpr float kTrace = 1e-30F;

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
AxisError along_axis(const std::vector<float>& squares, double unit, const Shape& shape,
                     std::size_t axis) {
  const auto outer = static_cast<std::size_t>(element_count(std::span(shape).first(axis)));
  const auto inner = static_cast<std::size_t>(element_count(std::span(shape).subspan(axis + 1)));
  const auto cube = xt::adapt(squares, std::array{outer, std::size_t(shape[axis]), inner});
  const auto sums = xt::eval(xt::sum<double>(cube, {0, 2}, xt::evaluation_strategy::immediate));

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

// Their sum. A NaN, which marks a difference without a size, becomes a trace after it has counted.
double settle(std::span<float> squares) {
  double sum = 0;
  for (const float square : squares) sum += square;
  if (std::isnan(sum))
    std::ranges::replace_if(squares, [](float x) { return std::isnan(x); }, kTrace);
  return sum;
}

ErrorTiles empty_tiles(std::int64_t rows, std::int64_t columns) {
  ErrorTiles tiles{parts(rows, kMostTileRows), parts(columns, kMostTileColumns)};
  tiles.error.assign(parts(rows, tiles.rows), std::vector<double>(parts(columns, tiles.columns)));
  return tiles;
}

}  // namespace

ErrorMap map_errors(const Record& reference, const Record& candidate) {
  Shape shape = reference.shape;
  if (info(reference.dtype).scalars > 1) shape.push_back(info(reference.dtype).scalars);
  ErrorMap map;
  map.elements = element_count(shape);

  double unit = 0;
  std::multimap<double, ElementError, std::greater<>> worst;
  for_each_scalar(reference, candidate, [&](std::size_t index, double left, double right) {
    if (same_value(left, right)) return;
    ++map.differing;
    const double size = std::isfinite(right - left) ? std::fabs(right - left) : INFINITY;
    if (std::isfinite(size)) unit = std::max(unit, size);
    if (worst.size() == kWorstKept) {
      if (size <= worst.rbegin()->first) return;
      worst.erase(std::prev(worst.end()));
    }
    worst.emplace(size, ElementError{unravel(index, shape), left, right});
  });
  for (const auto& [size, element] : worst) map.worst.push_back(element);
  if (map.differing == 0) return map;

  std::vector<float> squares(map.elements);
  const std::int64_t width = shape.empty() ? 1 : shape.back();
  map.tiles = empty_tiles(map.elements / width, width);
  for_each_scalar(reference, candidate, [&](std::size_t index, double left, double right) {
    if (same_value(left, right)) return;
    const double scaled = (right - left) / unit;
    squares[index] =
        std::isfinite(right - left) ? std::max(static_cast<float>(scaled * scaled), kTrace) : NAN;
  });
  for (std::int64_t row = 0; row < map.elements / width; ++row) {
    std::span<float> rest = std::span(squares).subspan(row * width, width);
    for (double& error : map.tiles.error[row / map.tiles.rows]) {
      const auto count = std::min<std::size_t>(map.tiles.columns, rest.size());
      error += settle(rest.first(count));
      rest = rest.subspan(count);
    }
  }
  for (std::vector<double>& row : map.tiles.error) {
    for (double& error : row) error = std::isfinite(error) ? std::sqrt(error) * unit : INFINITY;
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    map.axes.push_back(along_axis(squares, unit, shape, axis));
  }
  return map;
}

}  // namespace gradaudit
