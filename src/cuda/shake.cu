#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "src/cuda/check.h"
#include "src/cuda/shake.h"

namespace gradaudit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::uint64_t kMostBlocks = 2048;

template <typename Stored, typename Visit>
__device__ void for_own_numbers(const Layout& layout, const Visit& visit) {
  Stored* data = static_cast<Stored*>(const_cast<void*>(layout.data));
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < layout.count; i += stride) {
    std::uint64_t run = 0;
    if (!visit(data[layout.offset(i, run)], i)) return;
  }
}

template <typename Stored>
__global__ void survey_kernel(const __grid_constant__ Layout layout, float* has_fraction,
                              float* largest) {
  bool is_whole = true;
  std::uint32_t most = 0;
  for_own_numbers<Stored>(layout, [&](const Stored& stored, std::uint64_t) {
    const auto value = static_cast<Widened<Stored>>(stored);
    is_whole = is_whole && value == std::floor(value);
    most = max(most, magnitude_bits(value));
    return is_whole || largest != nullptr;
  });
  if (__syncthreads_or(!is_whole) && threadIdx.x == 0 && has_fraction != nullptr) *has_fraction = 1;
  if (largest == nullptr) return;
  for (int lanes = 16; lanes > 0; lanes /= 2) most = max(most, __shfl_down_sync(~0U, most, lanes));
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<std::uint32_t*>(largest), most);
}

template <typename Stored>
__global__ void shake_kernel(const __grid_constant__ Layout layout, const Shake settings) {
  const Shaker<Widened<Stored>> shaker(settings);
  for_own_numbers<Stored>(layout, [&](Stored& stored, std::uint64_t index) {
    stored = static_cast<Stored>(shaker(static_cast<Widened<Stored>>(stored), index));
    return true;
  });
}

// Calls `launch` with a number of the view's type, its layout, and a count of blocks.
template <typename Launch>
void launch_for(const View& view, const Launch& launch) {
  const Layout layout = scalar_layout(view);
  const auto blocks = static_cast<unsigned>(std::min(layout.count / kThreads + 1, kMostBlocks));
  switch (view.dtype) {
      // clang-format off
    case DType::Float16: launch(__half(), layout, blocks); break;
    case DType::BFloat16: launch(__nv_bfloat16(), layout, blocks); break;
    case DType::Float32: launch(0.0F, layout, blocks); break;
    case DType::Float64: launch(0.0, layout, blocks); break;
    default: throw std::logic_error("a noise run moves no numbers of this type");
      // clang-format on
  }
  check(cudaGetLastError(), "launch a kernel of a noise run");
}

}  // namespace

void survey(const View& view, float* has_fraction, float* largest, Stream stream) {
  launch_for(view, [&](auto number, const Layout& layout, unsigned blocks) {
    survey_kernel<decltype(number)>
        <<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(layout, has_fraction, largest);
  });
}

void shake(const View& view, const Shake& settings, Stream stream) {
  launch_for(view, [&](auto number, const Layout& layout, unsigned blocks) {
    shake_kernel<decltype(number)>
        <<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(layout, settings);
  });
}

}  // namespace gradaudit::cuda
