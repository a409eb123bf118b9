// What the plain and the careful sums of a block share.
//
// Each thread keeps to one residue: its chunks are a multiple of kResidues apart. They then share
// their buckets and their class's signs, and their sums stay in registers.
#pragma once

#include "src/cuda/atomics.cuh"
#include "src/cuda/chunk.cuh"
#include "src/cuda/ring.h"
#include "src/scalar.h"

namespace gradaudit::cuda {

inline constexpr int kWarps = 16;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr unsigned kResidues = kClasses * kChunksPerTile;

// A thread adds up no more chunks of float32 than this in floats, which bounds their rounding
// error.
inline constexpr int kMostChunks = 64;

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

template <typename T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = max(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

// Where a tensor's sums go.
struct Destination {
  const Ring& ring;
  std::uint32_t place;

  [[nodiscard]] __device__ __forceinline__ RingEntry& entry() const { return ring.entries[place]; }
  [[nodiscard]] __device__ __forceinline__ double& bucket(unsigned number) const {
    return ring.sketches[bucket_index(ring.capacity, place, number)];
  }
};

// Where the chunks of one residue go in the sketch.
struct Buckets {
  __device__ __forceinline__ explicit Buckets(unsigned residue) {
    const auto tile_class = static_cast<int>(residue / kChunksPerTile);
    const auto lane = static_cast<int>(residue % kChunksPerTile);
    signs = class_signs(tile_class, lane);
    first = lane * kChunk + rotation(tile_class);
  }

  [[nodiscard]] __device__ __forceinline__ unsigned of(int i) const {
    return (first + i) % kBuckets;
  }

  template <typename Number>
  [[nodiscard]] __device__ __forceinline__ Number with_sign(int i, Number sum) const {
    return ((signs >> i) & 1U) != 0 ? -sum : sum;
  }

  unsigned signs;
  unsigned first;
};

}  // namespace gradaudit::cuda
