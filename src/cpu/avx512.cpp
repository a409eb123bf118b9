#include "src/cpu/avx512.h"

#include <algorithm>

#ifdef __x86_64__
// GCC 12 takes the header's undefined vectors for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define GRADAUDIT_AVX512 [[gnu::target("avx512f,avx512dq,avx512bw,avx512vl")]]

namespace gradaudit::cpu {
namespace {

constexpr std::size_t kVectorBytes = 64;
constexpr std::size_t kReadAhead = 4096;  // The hardware's own prefetch stops at each page.

using Halves = std::uint16_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Pairs = std::uint64_t __attribute__((vector_size(kVectorBytes)));

// Each class's signs, a byte for each chunk.
alignas(32) const auto kClassSigns = [] {
  std::array<std::array<std::uint8_t, kChunksPerTile>, kClasses> signs{};
  for (int tile_class = 0; tile_class < kClasses; ++tile_class) {
    for (int i = 0; i < kChunksPerTile; ++i) signs[tile_class][i] = class_signs(tile_class, i);
  }
  return signs;
}();

// The sums of neighbouring lanes: first those of `one`, then those of `other`.
GRADAUDIT_AVX512 Pairs add_neighbours(Pairs one, Pairs other) {
  return __builtin_shufflevector(one, other, 0, 2, 4, 6, 8, 10, 12, 14) +
         __builtin_shufflevector(one, other, 1, 3, 5, 7, 9, 11, 13, 15);
}

template <typename Vector>
GRADAUDIT_AVX512 Vector load(const std::byte* numbers, int vector) {
  const std::byte* place = numbers + vector * kVectorBytes;
  __builtin_prefetch(place + kReadAhead);
  return reinterpret_cast<Vector>(_mm512_loadu_si512(place));
}

// A bit for each of 16 chunks.
GRADAUDIT_AVX512 std::uint32_t chunk_signs(std::uint32_t first) {
  Words mixed = Words{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16} + first;
  stir32(mixed);
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mixed));
}

// A bit for each scalar of a tile: whether it enters the sketch negated.
template <typename Mask>
GRADAUDIT_AVX512 auto negations(std::uint64_t tile) {
  const auto chunk = static_cast<std::uint32_t>(tile * kChunksPerTile);
  alignas(32) std::array<Mask, kChunksPerTile / sizeof(Mask)> negated;
  _mm256_storeu_epi8(negated.data(),
                     _mm256_movm_epi8(chunk_signs(chunk) | chunk_signs(chunk + 16) << 16U) ^
                         _mm256_loadu_epi8(kClassSigns[tile % kClasses].data()));
  asm("" : "+m"(negated));  // A mask is loaded more cheaply than it is taken from a vector.
  return negated;
}

// Multiplies all scalars of a 64-bit lane with their multipliers at once. With two of 32 bits,
// low * a + high * b is lane * a + high * (b - a * 2^32).
template <unsigned kBits>
class Multipliers {
 public:
  GRADAUDIT_AVX512 Multipliers() {
    for (unsigned part = 0; part < kParts; ++part) {
      for (unsigned lane = 0; lane < 8; ++lane) {
        const auto i = static_cast<int>((kParts * lane + part) % kChunk);
        const std::uint64_t factor = multiplier(i) - (part > 0 ? multiplier(i - 1) << kBits : 0);
        factors_[part][lane] = factor << (32 - kBits);  // What is hashed is the scalar as a float.
      }
    }
  }

  [[nodiscard]] GRADAUDIT_AVX512 Pairs times(Pairs lanes) const {
    Pairs sums = lanes * factors_[0];
    for (unsigned part = 1; part < kParts; ++part) sums += (lanes >> part * kBits) * factors_[part];
    return sums;
  }

 private:
  static constexpr unsigned kParts = 64 / kBits;
  std::array<Pairs, kParts> factors_{};
};

// The sum of the hashes of a tile's chunks, spread over the lanes. `most` gets its magnitudes.
template <typename Scalars, typename Factors>
[[gnu::always_inline]] GRADAUDIT_AVX512 inline Pairs hash_tile(const std::byte* numbers,
                                                               std::uint64_t tile,
                                                               const Factors& factors,
                                                               Scalars& most) {
  constexpr int kSize = sizeof most[0];  // Also how many vectors hold eight chunks.
  Pairs steps = (Pairs{0, 1, 2, 3, 4, 5, 6, 7} + tile * kChunksPerTile) * kHashStep;
  Pairs hashes{};
#pragma GCC unroll 4
  for (int group = 0; group < kChunksPerTile / 8; ++group, steps += 8 * kHashStep) {
    std::array<Pairs, kSize> products{};
#pragma GCC unroll 4
    for (int i = 0; i < kSize; ++i) {
      const auto bits = load<Scalars>(numbers, group * kSize + i);
      const Scalars sizes = bits & (~Scalars{} >> 1);
      most = sizes > most ? sizes : most;
      products[i] = factors.times(reinterpret_cast<Pairs>(sizes != 0 ? bits : 0));
    }
    Pairs mixed = add_neighbours(products[0], products[1]);
    if constexpr (kSize == 4)
      mixed = add_neighbours(mixed, add_neighbours(products[2], products[3]));
    mixed += steps;
    stir64(mixed);
    hashes += mixed;
  }
  return hashes;
}

// `most` has the bits of floats.
GRADAUDIT_AVX512 void add_totals(Pairs hashes, Words most, Partial& partial) {
  const std::uint32_t largest = _mm512_reduce_max_epu32(reinterpret_cast<__m512i>(most));
  partial.totals.largest = std::max<double>(partial.totals.largest, bits_as<float>(largest));
  for (int lane = 0; lane < 8; ++lane) partial.totals.counts[Totals::kHash] += hashes[lane];
}

GRADAUDIT_AVX512 bool reaches(Halves sizes, float limit) {
  const auto bits = static_cast<std::int16_t>(bits_as<std::uint32_t>(limit) >> 16U);
  return _mm512_cmpge_epu16_mask(reinterpret_cast<__m512i>(sizes), _mm512_set1_epi16(bits)) != 0;
}

GRADAUDIT_AVX512 void add_to(float* buckets, __m512 values) {
  _mm512_storeu_ps(buckets, _mm512_loadu_ps(buckets) + values);
}

}  // namespace

bool has_avx512() {
  static const bool has = __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has;
}

GRADAUDIT_AVX512 std::size_t add_floats_with_avx512(std::span<const std::byte> floats,
                                                    std::uint64_t tile, float mask_limit,
                                                    Partial& partial) {
  constexpr std::size_t kTileBytes = kBuckets * sizeof(float);
  static const Multipliers<32> factors;
  const __m512i limit = _mm512_castps_si512(_mm512_set1_ps(-mask_limit));
  Pairs hashes{};
  Words largest{};
  __m512d squares[kRowsOfSquares];
  for (int row = 0; row < kRowsOfSquares; ++row)
    squares[row] = _mm512_load_pd(partial.squares[row].data());
  std::size_t done = 0;
  for (; done < floats.size() / kTileBytes; ++done, ++tile) {
    const std::byte* numbers = &floats[done * kTileBytes];
    Words most = largest;
    const Pairs own = hash_tile(numbers, tile, factors, most);
    if (_mm512_cmpge_epu32_mask(reinterpret_cast<__m512i>(most), limit) != 0) break;
    hashes += own;
    largest = most;
    const auto negated = negations<__mmask8>(tile);
    double* buckets = &partial.sketch[rotation(static_cast<int>(tile % kClasses))];
#pragma GCC unroll 32
    for (int i = 0; i < kChunksPerTile; ++i) {
      const __m512d values =
          _mm512_cvtps_pd(_mm256_loadu_ps(reinterpret_cast<const float*>(numbers) + i * kChunk));
      const __m512d signed_values =
          _mm512_mask_xor_pd(values, negated[i], values, _mm512_set1_pd(-0.0));
      _mm512_storeu_pd(buckets + i * kChunk, _mm512_loadu_pd(buckets + i * kChunk) + signed_values);
      squares[i % kRowsOfSquares] = _mm512_fmadd_pd(values, values, squares[i % kRowsOfSquares]);
    }
  }
  for (int row = 0; row < kRowsOfSquares; ++row)
    _mm512_store_pd(partial.squares[row].data(), squares[row]);
  add_totals(hashes, largest, partial);
  return done;
}

GRADAUDIT_AVX512 std::size_t add_bfloats_with_avx512(std::span<const std::byte> bfloats,
                                                     std::uint64_t tile, float mask_limit,
                                                     Partial& partial) {
  constexpr std::size_t kTileBytes = kBuckets * sizeof(std::uint16_t);
  constexpr std::size_t kMostTiles = 64;  // Longer sums would round too much.
  constexpr float kLeastToSquare = 0x1p-48F;
  constexpr float kLeast = 0x1p-133F;
  static const Multipliers<16> factors;
  Pairs hashes{};
  Halves largest{};
  __m512d squares = _mm512_load_pd(partial.squares[0].data());
  // A word holds two scalars, so even buckets lie apart from odd ones.
  alignas(64) std::array<std::array<float, kBuckets>, 2> halves{};
  std::size_t done = 0;
  for (; done < std::min(bfloats.size() / kTileBytes, kMostTiles); ++done, ++tile) {
    const std::byte* numbers = &bfloats[done * kTileBytes];
    Halves most{};
    const Pairs own = hash_tile(numbers, tile, factors, most);
    if (reaches(most, -mask_limit) || (!reaches(most, kLeastToSquare) && reaches(most, kLeast)))
      break;
    hashes += own;
    largest = most > largest ? most : largest;
    const auto negated = negations<__mmask32>(tile);
    const int shift = rotation(static_cast<int>(tile % kClasses));
    float* of_lows = &halves[shift % 2][shift / 2];
    float* of_highs = &halves[(shift + 1) % 2][(shift + 1) / 2];
    __m512 low_squares{};
    __m512 high_squares{};
#pragma GCC unroll 8
    for (std::size_t i = 0; i < negated.size(); ++i) {
      const __m512i bits = _mm512_loadu_si512(numbers + i * kVectorBytes);
      const auto words = reinterpret_cast<Words>(
          _mm512_mask_add_epi16(bits, negated[i], bits, _mm512_set1_epi16(INT16_MIN)));
      const auto lows = reinterpret_cast<__m512>(words << 16U);
      const auto highs = reinterpret_cast<__m512>(words & 0xFFFF0000U);
      add_to(of_lows + 16 * i, lows);
      add_to(of_highs + 16 * i, highs);
      low_squares = _mm512_fmadd_ps(lows, lows, low_squares);
      high_squares = _mm512_fmadd_ps(highs, highs, high_squares);
    }
    const __m512 both = low_squares + high_squares;
    squares += _mm512_cvtps_pd(_mm512_castps512_ps256(both) + _mm512_extractf32x8_ps(both, 1));
  }
  if (done == 0) return 0;
  _mm512_store_pd(partial.squares[0].data(), squares);
  for (std::size_t i = 0; i < partial.sketch.size(); ++i) partial.sketch[i] += halves[i % 2][i / 2];
  const auto words = reinterpret_cast<Words>(largest);
  add_totals(hashes, words << 16U > words ? words << 16U : words & 0xFFFF0000U, partial);
  return done;
}

}  // namespace gradaudit::cpu

#else

namespace gradaudit::cpu {

bool has_avx512() {
  return false;
}

std::size_t add_floats_with_avx512(std::span<const std::byte> /*floats*/, std::uint64_t /*tile*/,
                                   float /*mask_limit*/, Partial& /*partial*/) {
  return 0;
}

std::size_t add_bfloats_with_avx512(std::span<const std::byte> /*bfloats*/, std::uint64_t /*tile*/,
                                    float /*mask_limit*/, Partial& /*partial*/) {
  return 0;
}

}  // namespace gradaudit::cpu

#endif
