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

constexpr int kVectors = kBuckets / 16;

using Words = std::uint32_t __attribute__((vector_size(64)));
using Pairs = std::uint64_t __attribute__((vector_size(64)));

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

GRADAUDIT_AVX512 Words load_words(const std::byte* floats, int vector) {
  return reinterpret_cast<Words>(_mm512_loadu_si512(floats + vector * sizeof(Words)));
}

// A bit for each of 16 chunks.
GRADAUDIT_AVX512 std::uint32_t chunk_signs(std::uint32_t first) {
  Words mixed = Words{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16} + first;
  stir32(mixed);
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mixed));
}

}  // namespace

bool has_avx512() {
  static const bool has = __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has;
}

GRADAUDIT_AVX512 bool add_tile_with_avx512(const std::byte* floats, std::uint64_t tile,
                                           float mask_limit, Partial& partial) {
  // Two words at a time: low * a + high * b is pair * a + high * (b - a * 2^32).
  Pairs of_pairs{};
  Pairs of_highs{};
#pragma GCC unroll 8
  for (int lane = 0; lane < 8; ++lane) {
    const int i = 2 * lane % kChunk;
    of_pairs[lane] = multiplier(i);
    of_highs[lane] = multiplier(i + 1) - (multiplier(i) << 32U);
  }
  const std::uint64_t first_chunk = tile * kChunksPerTile;
  Pairs steps = Pairs{0, 1, 2, 3, 4, 5, 6, 7} * kHashStep + first_chunk * kHashStep;
  Pairs hashes{};
  Words most{};
#pragma GCC unroll 4
  for (int first = 0; first < kVectors; first += 4, steps += 8 * kHashStep) {
    std::array<Pairs, 4> products{};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Words bits = load_words(floats, first + i);
      const Words sizes = bits & 0x7FFFFFFFU;
      most = sizes > most ? sizes : most;
      const auto pairs = reinterpret_cast<Pairs>(sizes != 0 ? bits : 0);
      products[i] = pairs * of_pairs + (pairs >> 32U) * of_highs;
    }
    Pairs mixed = steps + add_neighbours(add_neighbours(products[0], products[1]),
                                         add_neighbours(products[2], products[3]));
    stir64(mixed);
    hashes += mixed;
  }
  const std::uint32_t largest = _mm512_reduce_max_epu32(reinterpret_cast<__m512i>(most));
  if (largest >= bits_as<std::uint32_t>(-mask_limit)) return false;
  partial.totals.largest = std::max<double>(partial.totals.largest, bits_as<float>(largest));
  for (int lane = 0; lane < 8; ++lane) partial.totals.counts[Totals::kHash] += hashes[lane];

  const auto tile_class = static_cast<int>(tile % kClasses);
  const auto chunk = static_cast<std::uint32_t>(first_chunk);
  alignas(32) std::array<__mmask8, kChunksPerTile> negated;
  _mm256_storeu_epi8(negated.data(),
                     _mm256_movm_epi8(chunk_signs(chunk) | chunk_signs(chunk + 16) << 16U) ^
                         _mm256_loadu_epi8(kClassSigns[tile_class].data()));
  asm("" : "+m"(negated));  // A mask is loaded more cheaply than it is taken from a vector.
  double* buckets = &partial.sketch[rotation(tile_class)];
  __m512d squares[kRowsOfSquares];
  for (int row = 0; row < kRowsOfSquares; ++row)
    squares[row] = _mm512_load_pd(partial.squares[row].data());
#pragma GCC unroll 32
  for (int i = 0; i < kChunksPerTile; ++i) {
    const __m512d values =
        _mm512_cvtps_pd(_mm256_loadu_ps(reinterpret_cast<const float*>(floats) + i * kChunk));
    const __m512d signed_values =
        _mm512_mask_xor_pd(values, negated[i], values, _mm512_set1_pd(-0.0));
    _mm512_storeu_pd(buckets + i * kChunk, _mm512_loadu_pd(buckets + i * kChunk) + signed_values);
    squares[i % kRowsOfSquares] = _mm512_fmadd_pd(values, values, squares[i % kRowsOfSquares]);
  }
  for (int row = 0; row < kRowsOfSquares; ++row)
    _mm512_store_pd(partial.squares[row].data(), squares[row]);
  return true;
}

}  // namespace gradaudit::cpu

#else

namespace gradaudit::cpu {

bool has_avx512() {
  return false;
}

bool add_tile_with_avx512(const std::byte* /*floats*/, std::uint64_t /*tile*/, float /*mask_limit*/,
                          Partial& /*partial*/) {
  return false;
}

}  // namespace gradaudit::cpu

#endif
