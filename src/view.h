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

// Divides 32-bit numbers by multiplying, since a GPU has no instruction for it.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::uint64_t divisor) : reciprocal_(UINT64_MAX / divisor) {}

  // Exact below UINT32_MAX.
  [[nodiscard]] GRADAUDIT_SHARED std::uint32_t divide(std::uint32_t number) const {
    const std::uint64_t next = number + 1;
    return (next * (reciprocal_ >> 32U) + (next * (reciprocal_ & UINT32_MAX) >> 32U)) >> 32U;
  }

  bool operator==(const Divisor&) const = default;

 private:
  std::uint64_t reciprocal_ = 0;
};

// A view as scalars, with dimensions merged wherever memory allows, innermost first. It has at
// least one dimension, and is plain data, so that a kernel can take it by value.
struct Layout {
  const void* data;
  std::uint64_t count;
  int dims;
  std::uint64_t sizes[kMaxViewDims + 1];
  std::int64_t strides[kMaxViewDims + 1];
  Divisor divisors[kMaxViewDims + 1];  // Of the sizes.

  [[nodiscard]] GRADAUDIT_SHARED bool dense() const { return dims == 1 && strides[0] == 1; }

  // Where scalar `index` lies, and how many follow it in the innermost dimension, itself included.
  GRADAUDIT_SHARED std::int64_t offset(std::uint64_t index, std::uint64_t& run) const {
    std::int64_t result = 0;
    run = sizes[0] - index;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 0; dim + 1 < dims; ++dim) {
      const std::uint64_t outer =
          count < UINT32_MAX ? divisors[dim].divide(index) : index / sizes[dim];
      const std::uint64_t within = index - outer * sizes[dim];
      if (dim == 0) run = sizes[0] - within;
      result += static_cast<std::int64_t>(within) * strides[dim];
      index = outer;
    }
    return result + static_cast<std::int64_t>(index) * strides[dims - 1];
  }

  bool operator==(const Layout&) const = default;
};

// One entry for each number: two for a complex or packed element.
Layout scalar_layout(const View& view);

// One entry for each stored unit of `info(info(dtype).scalar).size` bytes, for copying.
Layout storage_layout(const View& view);

}  // namespace gradaudit
