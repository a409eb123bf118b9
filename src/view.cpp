#include "src/view.h"

#include <functional>
#include <numeric>
#include <stdexcept>

namespace gradaudit {

std::int64_t element_count(std::span<const std::int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Layout scalar_layout(const View& view) {
  const DTypeInfo& type = info(view.dtype);
  const bool complex = type.scalar != view.dtype;
  Layout layout{};
  layout.data = view.data;
  layout.count = static_cast<std::uint64_t>(element_count(view.shape)) * type.scalars;

  const auto add = [&layout](std::int64_t size, std::int64_t stride) {
    if (size == 1) return;
    const int last = layout.dims - 1;
    if (last >= 0 &&
        layout.strides[last] * static_cast<std::int64_t>(layout.sizes[last]) == stride) {
      layout.sizes[last] *= size;
      return;
    }
    if (layout.dims > kMaxViewDims) {
      throw std::invalid_argument("a view has too many dimensions that cannot be merged");
    }
    layout.sizes[layout.dims] = size;
    layout.strides[layout.dims++] = stride;
  };
  if (layout.count > 0) {
    add(type.scalars, complex ? 1 : 0);  // The halves of a packed element share their byte.
    for (std::size_t dim = view.shape.size(); dim-- > 0;) {
      add(view.shape[dim], view.strides[dim] * (complex ? 2 : 1));
    }
    for (int dim = 0; dim < layout.dims; ++dim) layout.divisors[dim] = Divisor(layout.sizes[dim]);
  }
  if (layout.dims == 0) {
    layout.dims = 1;
    layout.sizes[0] = layout.count;
    layout.strides[0] = 1;
  }
  return layout;
}

Layout storage_layout(const View& view) {
  View stored = view;
  if (view.dtype == DType::Float4E2M1Pair) stored.dtype = DType::UInt8;
  return scalar_layout(stored);
}

}  // namespace gradaudit
