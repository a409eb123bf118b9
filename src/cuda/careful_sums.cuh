// A block's sums of any values, in doubles.
#pragma once

#include "src/cuda/block_sums.cuh"

namespace gradaudit::cuda {

// The whole warp calls it, with `sums` in shared memory.
__device__ __forceinline__ void add_totals(const Totals& totals, Totals& sums) {
  const bool leads = threadIdx.x % 32 == 0;
#pragma unroll
  for (int i = 0; i < Totals::kCounts; ++i) {
    if (!__any_sync(~0U, totals.counts[i] != 0)) continue;
    const Counter sum = warp_sum(totals.counts[i]);
    if (leads) atomicAdd(&sums.counts[i], sum);
  }
#pragma unroll
  for (int i = 0; i < Totals::kSquares; ++i) {
    if (!__any_sync(~0U, totals.squares[i] != 0)) continue;
    const double sum = warp_sum(totals.squares[i]);
    if (leads) atomicAdd(&sums.squares[i], sum);
  }
  const double largest = warp_max(totals.largest);
  // Doubles that are not negative are ordered like their bits.
  if (leads) atomicMax(reinterpret_cast<Counter*>(&sums.largest), bits_as<Counter>(largest));
}

// One thread's.
template <typename Format>
struct CarefulSums {
  Totals totals{};
  double sketch[kChunk] = {};
  double mask_sketch[kChunk] = {};

  __device__ __forceinline__ void add(const Chunk<typename Format::Bits>& chunk,
                                      std::uint64_t index, int count) {
    const double sign = chunk_sign(index) != 0 ? -1 : 1;
    std::uint64_t products = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i >= count) break;
      const auto value = Format::decode(chunk.bits[i], i);
      products += word(value) * multiplier(i);
      totals.add(value, index * kChunk + i, Format::kMaskLimit, sign, sketch[i], mask_sketch[i]);
    }
    totals.counts[Totals::kHash] += chunk_hash(products, index);
  }

  // The whole warp calls it, with sums in shared memory.
  __device__ __forceinline__ void add_to(Sums& sums, const Buckets& buckets) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const unsigned bucket = buckets.of(i);
      if (sketch[i] != 0) atomicAdd(&sums.sketch[bucket], buckets.with_sign(i, sketch[i]));
      if (mask_sketch[i] != 0) {
        atomicAdd(&sums.mask_sketch[bucket], buckets.with_sign(i, mask_sketch[i]));
      }
    }
    add_totals(totals, sums.totals);
  }
};

// These two are for the whole block.
__device__ __forceinline__ void clear(Sums& sums) {
  auto* words = reinterpret_cast<Counter*>(&sums);
  for (unsigned i = threadIdx.x; i < sizeof(Sums) / sizeof(Counter); i += kThreads) words[i] = 0;
}

__device__ __forceinline__ void add_sums(const Sums& part, const Destination& to) {
  RingEntry& sums = to.entry();
  const unsigned i = threadIdx.x;
  const auto add = [](auto& sum, auto value) {
    if (value != 0) add_global(sum, value);
  };
  if (i < kBuckets) add(to.bucket(i), part.sketch[i]);
  if (i < kBuckets) add(sums.mask_sketch[i], part.mask_sketch[i]);
  if (i < Totals::kCounts) add(sums.totals.counts[i], part.totals.counts[i]);
  if (i < Totals::kSquares) add(sums.totals.squares[i], part.totals.squares[i]);
  if (i == 0) raise_global(sums.totals.largest, part.totals.largest);
}

}  // namespace gradaudit::cuda
