// A tensor's memory, and the walk over it in logical (row-major) order.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "src/dtype.h"
#include "src/portable.h"

namespace gradaudit {

using Shape = std::vector<std::int64_t>;

std::int64_t element_count(std::span<const std::int64_t> shape);

// Borrows everything that it points to. Strides count elements.
struct View {
  const void* data = nullptr;
  DType dtype = DType::Float32;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
};

// As in PyTorch's own CUDA kernels.
inline constexpr int kMaxViewDims = 25;

// A view as scalars, with dimensions merged wherever memory allows, innermost first. It has at
// least one dimension, and is plain data, so that a kernel can take it by value.
struct Layout {
  const void* data;
  std::uint64_t count;
  int dims;
  std::uint64_t sizes[kMaxViewDims + 1];
  std::int64_t strides[kMaxViewDims + 1];

  [[nodiscard]] GRADAUDIT_SHARED bool dense() const { return dims == 1 && strides[0] == 1; }

  // Where scalar `index` lies, and how many follow it in the innermost dimension, itself included.
  // `Index` may be 32 bits wide if `count` fits, which makes the divisions much cheaper.
  template <typename Index>
  GRADAUDIT_SHARED std::int64_t offset(Index index, Index& run) const {
    std::int64_t result = 0;
    run = static_cast<Index>(sizes[0]) - index;
    for (int dim = 0; dim + 1 < dims; ++dim) {
      const auto size = static_cast<Index>(sizes[dim]);
      const Index within = index % size;
      if (dim == 0) run = size - within;
      result += static_cast<std::int64_t>(within) * strides[dim];
      index /= size;
    }
    return result + static_cast<std::int64_t>(index) * strides[dims - 1];
  }
};

// One entry for each number: two for a complex or packed element.
Layout scalar_layout(const View& view);

// One entry for each stored unit of `info(info(dtype).scalar).size` bytes, for copying.
Layout storage_layout(const View& view);

}  // namespace gradaudit
