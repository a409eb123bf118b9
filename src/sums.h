// The arithmetic of a fingerprint, shared by the CPU and CUDA kernels. docs/architecture.md says
// what it is for.
//
// Scalars are taken in logical order, in chunks of 8 and tiles of 256; the last is padded with
// zeros. Everything here is a sum, so that kernels may split the work as they like.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "src/portable.h"

namespace gradaudit {

inline constexpr int kChunk = 8;
inline constexpr int kBuckets = 256;
inline constexpr int kChunksPerTile = kBuckets / kChunk;

// Tiles this far apart form a class, with one rotation of the buckets and one pattern of signs, so
// a warp that stays in a class keeps its sums in registers. It is prime, so that a column of any
// usual width meets every class, and 16 times it nearly fills 132 multiprocessors with 32 warps.
inline constexpr int kClasses = 263;

// These two work in place, so that they can take vectors of any width too.
template <typename Words>
GRADAUDIT_SHARED void stir32(Words& x) {
  x *= 0x9E3779B1U;
  x = (x ^ (x >> 15)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;  // Only its upper bits are well mixed.
}

template <typename Words>
GRADAUDIT_SHARED void stir64(Words& x) {
  constexpr std::uint64_t kFactor = 0xD6E8FEB86659FD93ULL;
  x = (x ^ (x >> 32)) * kFactor;
  x = (x ^ (x >> 32)) * kFactor;
  x ^= x >> 32;
}

GRADAUDIT_SHARED std::uint32_t mix32(std::uint32_t x) {
  stir32(x);
  return x;
}

GRADAUDIT_SHARED std::uint64_t mix64(std::uint64_t x) {
  stir64(x);
  return x;
}

// What is hashed of a value: -0 counts as +0, and all NaNs alike.
GRADAUDIT_SHARED std::uint32_t word(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(__fadd_rn(value, 0.0F));  // A device's every NaN result is 0x7FFFFFFF.
#else
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t rest = bits & 0x7FFFFFFFU;
  if (rest > 0x7F800000U) return 0x7FFFFFFFU;
  return rest == 0 ? 0 : bits;
#endif
}

// Folded, or two flipped sign bits would cancel in a chunk's sum of products.
GRADAUDIT_SHARED std::uint64_t word(std::uint64_t value) {
  return value ^ (value >> 32);
}

GRADAUDIT_SHARED std::uint64_t word(std::int64_t value) {
  return word(static_cast<std::uint64_t>(value));
}

GRADAUDIT_SHARED std::uint64_t word(double value) {
  if (std::isnan(value)) return word(std::uint64_t{0x7FFFFFFFFFFFFFFF});
  return value == 0 ? 0 : word(bits_as<std::uint64_t>(value));
}

// Odd, so that a change in one scalar always changes its chunk's hash.
GRADAUDIT_SHARED std::uint64_t multiplier(int position) {
  return mix64(0x51ED270B + position) | 1U;
}

inline constexpr std::uint64_t kHashStep = 0x9E3779B97F4A7C15ULL;

// `products` is the sum over the chunk of word(value) * multiplier(position).
GRADAUDIT_SHARED std::uint64_t chunk_hash(std::uint64_t products, std::uint64_t chunk) {
  return mix64(products + chunk * kHashStep);
}

// A scalar enters the sketch negated if just one of its chunk's and its class's signs is set.
GRADAUDIT_SHARED std::uint32_t chunk_sign(std::uint64_t chunk) {
  return mix32(static_cast<std::uint32_t>(chunk) + 1) & 0x80000000U;
}

// One bit for each scalar of the `lane`th chunk of a tile.
GRADAUDIT_SHARED std::uint32_t class_signs(int tile_class, int lane) {
  return mix32(0x40000000U + tile_class * kChunksPerTile + lane) >> 24;
}

// Scalar p of a tile falls into bucket (p + rotation) % 256.
GRADAUDIT_SHARED int rotation(int tile_class) {
  return static_cast<int>(mix32(0x20000000U + tile_class) >> 24);
}

// Squares are summed in three ranges, each at its own scale, so that none overflows or vanishes.
inline constexpr double kRangeLimit = 0x1p400;
inline constexpr double kRangeScale = 0x1p600;

struct Totals {
  // Indices of `counts`.
  enum : std::uint8_t { kHash, kNonfiniteHash, kMaskHash, kNans, kInfinities, kMasked, kCounts };
  // Indices of `squares`; add kOfMasks for those of mask values.
  enum : std::uint8_t { kSmall, kMedium, kLarge, kOfMasks, kSquares = 2 * kOfMasks };

  unsigned long long counts[kCounts];  // NOLINT(google-runtime-int): the type of CUDA's atomics.
  double squares[kSquares];
  double largest;

  GRADAUDIT_SHARED void add_square(double size, int first) {
    if (size > kRangeLimit) {
      squares[first + kLarge] += (size / kRangeScale) * (size / kRangeScale);
    } else if (size < 1 / kRangeLimit) {
      squares[first + kSmall] += (size * kRangeScale) * (size * kRangeScale);
    } else {
      squares[first + kMedium] += size * size;
    }
  }

  // Takes in any scalar, except for its part in kHash. `sign` is 1 or -1.
  template <typename Value>
  GRADAUDIT_SHARED void add(Value value, std::uint64_t index, double mask_limit, double sign,
                            double& bucket, double& mask_bucket) {
    const auto x = static_cast<double>(value);
    const double size = std::fabs(x);
    if (!std::isfinite(x)) {
      counts[kNans] += std::isnan(x) ? 1 : 0;
      counts[kInfinities] += std::isnan(x) ? 0 : 1;
      counts[kNonfiniteHash] += chunk_hash(word(x), index);
      return;
    }
    largest = size > largest ? size : largest;
    if (x <= mask_limit) {
      ++counts[kMasked];
      counts[kMaskHash] += chunk_hash(word(x), index);
      add_square(size, kOfMasks);
      mask_bucket += sign * x;
    } else {
      add_square(size, 0);
      bucket += sign * x;
    }
  }
};

struct Sums {
  Totals totals;
  double sketch[kBuckets];
  double mask_sketch[kBuckets];
};

}  // namespace gradaudit
