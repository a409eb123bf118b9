// A block's sums of ordinary values, in floats.
#pragma once

#include "src/cuda/block_sums.cuh"

namespace gradaudit::cuda {

#if __CUDA_ARCH__ >= 860
inline constexpr bool kComparesPairs = true;
#else
inline constexpr bool kComparesPairs = false;
#endif

// The sum of products of a bfloat16 chunk, in three multiplications a pair where four are usual.
// Its words end in 16 zeros, so one product of the packed pair covers both multipliers' upper
// halves. What that adds besides is taken off the first's multiplier.
__device__ __forceinline__ std::uint64_t products_of_pairs(const std::uint32_t (&pairs)[kChunk / 2],
                                                           const float (&values)[kChunk]) {
  std::uint64_t sum = 0;
  std::uint32_t upper_sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const std::uint64_t of_second = multiplier(i + 1);
    const std::uint64_t upper = (of_second >> 32U) & 0xFFFFU;
    const std::uint64_t of_first = multiplier(i) - (upper << 16U);
    sum += __float_as_uint(values[i]) * (of_first & UINT32_MAX);
    sum += __float_as_uint(values[i + 1]) * (of_second & UINT32_MAX);
    upper_sum += pairs[i / 2] * static_cast<std::uint32_t>(upper + (of_first >> 32U << 16U));
  }
  auto halves = bits_as<uint2>(sum);
  halves.y += upper_sum;
  return bits_as<std::uint64_t>(halves);
}

// One thread's sums in floats, with a sketch for each of its residues. Nothing is tested as it
// reads: whether floats could take the values shows in the end, and if not, the block reads them
// again with care.
template <typename Format, int kSketches>
struct PlainSums {
  using Bits = typename Format::Bits;

  std::uint64_t hash = 0;
  float largest = 0;
  float squares = 0;
  float sketches[kSketches][kChunk] = {};
  std::uint32_t largest_pair = 0;  // Two bfloat16s, of any sign, that `largest` has yet to take in.

  // Scalars from `count` on are padding.
  __device__ __forceinline__ void add(const Chunk<Bits>& chunk, unsigned index,
                                      int count = kChunk) {
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = __uint_as_float(word(i < count ? Format::decode(chunk.bits[i], i) : 0.0F));
    }
    add_values(values, index, 0);
  }

  // The same for a whole chunk that has no -0.
  __device__ __forceinline__ void add_unsigned_zeros(const Vectors<Bits>& loaded, unsigned index,
                                                     int sketch = 0) {
    float values[kChunk];
    if constexpr (kComparesPairs && std::is_same_v<Format, format::BFloat16>) {
      const auto pairs = bits_as<Chunk<std::uint32_t, kChunk / 2>>(loaded);
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const std::uint32_t pair = pairs.bits[i];
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest_pair) : "r"(pair));
        values[2 * i] = __uint_as_float(__byte_perm(pair, 0, 0x1044));  // A shift would multiply.
        values[2 * i + 1] = __uint_as_float(pair & 0xFFFF0000U);
      }
      add_rest(values, products_of_pairs(pairs.bits, values), index, sketch);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = Format::decode(loaded.chunk().bits[i], i);
      add_values(values, index, sketch);
    }
  }

  __device__ __forceinline__ void add_values(const float (&values)[kChunk], unsigned index,
                                             int sketch) {
    std::uint64_t products = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      products += __float_as_uint(values[i]) * multiplier(i);
      largest = fmaxf(largest, fabsf(values[i]));
    }
    add_rest(values, products, index, sketch);
  }

  __device__ __forceinline__ void add_rest(const float (&values)[kChunk], std::uint64_t products,
                                           unsigned index, int sketch) {
    const float sign = copysignf(1, __uint_as_float(chunk_sign(index)));
    float chunk_squares = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk_squares = fmaf(values[i], values[i], chunk_squares);
      sketches[sketch][i] = fmaf(values[i], sign, sketches[sketch][i]);
    }
    hash += chunk_hash(products, index);
    squares += chunk_squares;
  }

  // Afterwards, each lane has the warp's totals. False for masks, NaNs, infinities, and squares
  // that overflowed or vanished.
  __device__ __forceinline__ bool join_warp() {
    constexpr float kLimit = -Format::kMaskLimit < 0x1p50F ? -Format::kMaskLimit : 0x1p50F;
    hash = warp_sum<Counter>(hash);
    squares = warp_sum(squares);
    largest = fmaxf(largest, fabsf(__uint_as_float(largest_pair << 16U)));
    largest = warp_max(fmaxf(largest, fabsf(__uint_as_float(largest_pair & 0xFFFF0000U))));
    return largest < kLimit && (squares >= 0x1p-112F || (largest == 0 && squares == 0));
  }
};

// In shared memory.
struct PlainBlock {
  // With this padding, neither a warp's writes nor reads by bucket have bank conflicts.
  static constexpr int kPitch = 36;

  float sketches[kWarps][kChunk * kPitch];
  Counter hashes[kWarps];
  float squares[kWarps];
  float largest[kWarps];

  __device__ __forceinline__ float& bucket(unsigned warp, unsigned number) {
    return sketches[warp][(number % kChunk) * kPitch + number / kChunk];
  }

  template <typename Format, typename Walk>
  __device__ __forceinline__ void take(const PlainSums<Format, Walk::kSketches>& sums,
                                       const Walk& walk) {
    const unsigned warp = threadIdx.x / 32;
    const unsigned lane = threadIdx.x % 32;
    if constexpr (!Walk::kWholeTile) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) bucket(warp, lane * kChunk + i) = 0;
      __syncwarp();
    }
#pragma unroll
    for (int sketch = 0; sketch < Walk::kSketches; ++sketch) {
      const Buckets buckets(walk.residue(sketch));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float sum = buckets.with_sign(i, sums.sketches[sketch][i]);
        if constexpr (Walk::kWholeTile) {
          bucket(warp, buckets.of(i)) = sum;
        } else if (sum != 0) {
          atomicAdd(&bucket(warp, buckets.of(i)), sum);
        }
      }
    }
    if (lane == 0) {
      hashes[warp] = sums.hash;
      squares[warp] = sums.squares;
      largest[warp] = sums.largest;
    }
  }

  // A thread for each bucket, and one of a further warp for each total.
  __device__ __forceinline__ void add_to(const Destination& to) {
    Totals& totals = to.entry().totals;
    if (threadIdx.x < kBuckets) {
      float parts[4] = {};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) parts[warp % 4] += bucket(warp, threadIdx.x);
      add_global(to.bucket(threadIdx.x), double{parts[0] + parts[1]} + (parts[2] + parts[3]));
    } else if (threadIdx.x == kBuckets) {
      Counter sum = 0;
#pragma unroll
      for (const Counter part : hashes) sum += part;
      add_global(totals.counts[Totals::kHash], sum);
    } else if (threadIdx.x == kBuckets + 32) {
      float parts[4] = {};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) parts[warp % 4] += squares[warp];
      add_global(totals.squares[Totals::kMedium],
                 double{parts[0] + parts[1]} + (parts[2] + parts[3]));
    } else if (threadIdx.x == kBuckets + 64) {
      float most = 0;
#pragma unroll
      for (const float part : largest) most = fmaxf(most, part);
      raise_global(totals.largest, most);
    }
  }
};

}  // namespace gradaudit::cuda
