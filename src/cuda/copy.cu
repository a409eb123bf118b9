// Kernels that keep a probed tensor's values in device memory.
#include <algorithm>

#include "src/cuda/check.h"
#include "src/cuda/ring.h"

namespace gradaudit::cuda {
namespace {

constexpr int kThreads = 256;

// A kernel of its own, so that all blocks of the copy agree on the slot while the host releases
// others.
__global__ void claim_slot_kernel(Scratch* scratch, Counter slots) {
  const Counter released = *static_cast<volatile Counter*>(&scratch->released);
  scratch->slot = scratch->kept < released + slots ? scratch->kept++ % slots : kNone;
}

template <typename Unit>
__global__ void copy_kernel(const __grid_constant__ Layout layout, const Launch launch) {
  const Counter slot = launch.slots > 0 ? launch.scratch->slot : 0;
  if (slot == kNone) return;
  Unit* out = reinterpret_cast<Unit*>(launch.values) + slot * layout.count;
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < layout.count; i += stride) {
    std::uint64_t run = 0;
    out[i] = static_cast<const Unit*>(layout.data)[layout.offset(i, run)];
  }
}

}  // namespace

void launch_copy(const View& view, const Launch& launch, int multiprocessors, cudaStream_t stream) {
  const Layout layout = storage_layout(view);
  if (launch.slots > 0) claim_slot_kernel<<<1, 1, 0, stream>>>(launch.scratch, launch.slots);
  const auto blocks = static_cast<unsigned>(
      std::min<std::uint64_t>(layout.count / kThreads + 1, std::uint64_t{8} * multiprocessors));
  const std::size_t size = info(info(view.dtype).scalar).size;
  const auto kernel = size == 1   ? copy_kernel<std::uint8_t>
                      : size == 2 ? copy_kernel<std::uint16_t>
                      : size == 4 ? copy_kernel<std::uint32_t>
                                  : copy_kernel<std::uint64_t>;
  kernel<<<blocks, kThreads, 0, stream>>>(layout, launch);
  check(cudaGetLastError(), "launch the copy of a probe's values");
}

}  // namespace gradaudit::cuda
