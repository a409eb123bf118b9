// The fingerprint of a shard, by its positions in the whole tensor.
#include <algorithm>

#include "src/cuda/careful_sums.cuh"
#include "src/cuda/check.h"
#include "src/cuda/entry.cuh"

namespace gradaudit::cuda {
namespace {

constexpr std::uint64_t kLeastOfThread = 8;  // Scalars.

template <typename Format>
__global__ void __launch_bounds__(kThreads)
    placed_kernel(const __grid_constant__ Launch launch, const __grid_constant__ PlacedView view,
                  Counter ticket) {
  const unsigned blocks = gridDim.x - 1;
  if (blockIdx.x == 0) {
    if (threadIdx.x >= 32) return;
    open_entries(launch, 1, [ticket](int) { return ticket; }, [blocks](int) { return blocks; });
    return;
  }
  __shared__ Sums shared;
  __shared__ std::uint32_t place;
  clear(shared);
  __syncthreads();
  Totals totals{};
  for (std::uint64_t i = std::uint64_t{blockIdx.x - 1} * kThreads + threadIdx.x; i < view.count;
       i += std::uint64_t{blocks} * kThreads) {
    view.read<Format>(i, totals, [](int bucket, double sum, double mask_sum) {
      if (sum != 0) atomicAdd(&shared.sketch[bucket], sum);
      if (mask_sum != 0) atomicAdd(&shared.mask_sketch[bucket], mask_sum);
    });
  }
  add_totals(totals, shared.totals);
  if (threadIdx.x == 0) {
    Counter claim = 0;
    while (claim == 0) claim = peek_at_claim(launch);
    place = place_of(launch.ring, claim, 0);
  }
  __syncthreads();
  if (place != kNoRoom) {
    add_sums(shared, {launch.ring, place});
    __syncthreads();
    if (threadIdx.x == 0) commit(launch.ring, place);
  }
  if (threadIdx.x == 0) acknowledge_claim(launch);
}

}  // namespace

void launch_placed(const View& view, const Placement& placement, Counter ticket,
                   const Launch& launch, int multiprocessors, cudaStream_t stream) {
  const PlacedView placed = placed_view(view, placement);
  static_assert(sizeof launch + sizeof placed + sizeof ticket <= 4096);
  const auto blocks = static_cast<unsigned>(std::min<std::uint64_t>(
      placed.count / (kThreads * kLeastOfThread) + 1, std::uint64_t{2} * multiprocessors));
  with_format(view.dtype, [&]<typename Format>(Format) {
    placed_kernel<Format><<<blocks + 1, kThreads, 0, stream>>>(launch, placed, ticket);
  });
  check(cudaGetLastError(), "launch the kernel for a shard");
}

}  // namespace gradaudit::cuda
