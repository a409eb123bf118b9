// The fingerprint kernel, and the arguments that tell it what to read.
#pragma once

#include "src/cuda/careful_sums.cuh"
#include "src/cuda/crosswise.cuh"
#include "src/cuda/entry.cuh"
#include "src/cuda/walks.cuh"

namespace gradaudit::cuda {

inline constexpr int kBlocksPerMultiprocessor = 2;

// One tensor's share of a grid. Blocks are counted without the one that opens the entries.
struct Share {
  Counter ticket;
  unsigned end_block;
  unsigned warps;
  unsigned depth;  // The most tiles that a warp takes.
};

// A work holds the `shares` of a launch's tensors, and makes a thread's walk over one of them.
template <typename Format, typename Chunks, int kMost>
struct VectorWork {
  int count;
  Share shares[kMost];
  Chunks tensors[kMost];

  [[nodiscard]] __device__ VectorWalk<Format, Chunks> walk(int number, unsigned block) const {
    return {{block, shares[number].warps}, shares[number].depth, tensors[number]};
  }
};

template <typename Format>
struct StridedWork {
  static constexpr int count = 1;
  Share shares[1];
  Layout layout;

  [[nodiscard]] __device__ StridedWalk<Format> walk(int /*number*/, unsigned block) const {
    return {{block, shares[0].warps}, layout};
  }
};

template <typename Format, int kRows>
struct CrosswiseWork {
  static constexpr int count = 1;
  Share shares[1];
  Crosswise plan;

  [[nodiscard]] __device__ CrosswiseWalk<Format, kRows> walk(int /*number*/, unsigned block) const {
    return {plan, block};
  }
};

template <typename Work>
__device__ __forceinline__ unsigned first_block(const Work& work, int number) {
  return number == 0 ? 0 : work.shares[number - 1].end_block;
}

template <typename Work>
__device__ __forceinline__ int tensor_of(const Work& work, unsigned block) {
  if constexpr (sizeof(work.shares) == sizeof(Share)) return 0;
  int low = 0;
  for (int high = work.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (block < work.shares[middle].end_block) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// It stands apart so that its many registers are not the kernel's.
template <typename Format, typename Work>
__device__ __noinline__ void read_carefully(const Work& work, int number, unsigned block,
                                            const Ring& ring, std::uint32_t place) {
  __shared__ Sums shared;
  clear(shared);
  __syncthreads();
  const auto walk = work.walk(number, block);
#pragma unroll 1
  for (int sketch = 0; sketch < walk.kSketches; ++sketch) {
    CarefulSums<Format> sums;
    walk.visit(sketch, [&sums](const auto& chunk, std::uint64_t index, int count) {
      sums.add(chunk, index, count);
    });
    sums.add_to(shared, Buckets(walk.residue(sketch)));
  }
  __syncthreads();
  add_sums(shared, {ring, place});
}

template <typename Format, typename Work>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    fingerprint_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Work work) {
  if (blockIdx.x == 0) {
    if (threadIdx.x >= 32) return;
    open_entries(
        launch, work.count, [&work](int number) { return work.shares[number].ticket; },
        [&work](int number) { return work.shares[number].end_block - first_block(work, number); });
    return;
  }
  __shared__ PlainBlock plain;
  __shared__ std::uint32_t place;
  const int number = tensor_of(work, blockIdx.x - 1);
  const unsigned block = blockIdx.x - 1 - first_block(work, number);
  const bool finds_place = threadIdx.x == kThreads - 1;

  bool is_plain = false;
  Counter claim = 0;
  if constexpr (std::is_same_v<typename Format::Value, float>) {
    const auto walk = work.walk(number, block);
    PlainSums<Format, decltype(walk)::kSketches> sums;
    is_plain = walk.read(sums);
    if (finds_place) claim = peek_at_claim(launch);  // Early, so that the next lines hide the wait.
    is_plain = sums.join_warp() && is_plain;
    plain.take(sums, walk);
  }
  if (finds_place) {
    while (claim == 0) claim = peek_at_claim(launch);
    place = place_of(launch.ring, claim, number);
  }
  is_plain = __syncthreads_and(is_plain ? 1 : 0) != 0;
  if (is_plain) end_reading();
  if (place != kNoRoom) {
    if (is_plain) {
      plain.add_to({launch.ring, place});
    } else {
      read_carefully<Format>(work, number, block, launch.ring, place);
    }
    __syncthreads();
    if (threadIdx.x == 0) commit(launch.ring, place);
  }
  if (finds_place) acknowledge_claim(launch);
}

}  // namespace gradaudit::cuda
