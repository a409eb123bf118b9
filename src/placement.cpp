#include "src/placement.h"

#include <algorithm>
#include <stdexcept>

namespace gradaudit {

Placement Placement::of_whole(const Shape& shape) {
  Placement placement{.whole = shape};
  for (const std::int64_t size : shape) placement.segments.push_back({{0, size}});
  return placement;
}

Shape Placement::shape() const {
  Shape sizes;
  for (const std::vector<Segment>& axis : segments) {
    std::int64_t& size = sizes.emplace_back();
    for (const Segment& segment : axis) size += segment.size;
  }
  return sizes;
}

bool Placement::is_valid() const {
  if (segments.size() != whole.size() || whole.size() > kMaxViewDims) return false;
  std::size_t count = 0;
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    count += segments[dim].size();
    for (const auto& [start, size] : segments[dim]) {
      if (start < 0 || size < 0 || start > whole[dim] || size > whole[dim] - start) return false;
    }
  }
  return count <= PlacedView::kMostSegments && term >= 0 && term < terms;
}

PlacedView placed_view(const View& view, const Placement& placement) {
  if (!placement.is_valid() || !std::ranges::equal(placement.shape(), view.shape))
    throw std::invalid_argument("a placement does not fit its tensor");
  const DTypeInfo& type = info(view.dtype);
  const bool complex = type.scalar != view.dtype;
  PlacedView placed{.data = view.data};
  placed.count = static_cast<std::uint64_t>(element_count(view.shape)) * type.scalars;
  int shifts = 0;
  std::uint64_t whole_stride = 1;
  const auto add = [&](std::int64_t stride, std::int64_t whole, const std::vector<Segment>& parts) {
    PlacedView::Axis& axis = placed.axes[placed.dims++] = {0, stride, whole_stride, shifts};
    for (const auto& [start, size] : parts) {
      placed.shifts[shifts++] = {axis.size + size, start - static_cast<std::int64_t>(axis.size)};
      axis.size += size;
    }
    whole_stride *= whole;
  };
  // The halves of a packed element share their byte.
  if (type.scalars > 1) add(complex ? 1 : 0, type.scalars, {{0, type.scalars}});
  for (std::size_t dim = view.shape.size(); dim-- > 0;) {
    add(view.strides[dim] * (complex ? 2 : 1), placement.whole[dim], placement.segments[dim]);
  }
  return placed;
}

}  // namespace gradaudit
