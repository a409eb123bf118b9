#include "src/cpu/fingerprint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>

#include "src/cpu/avx512.h"
#include "src/cpu/gather.h"
#include "src/scalar.h"

// The loader picks the widest version that the processor has. Its resolver runs before a
// sanitizer's runtime is ready.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define GRADAUDIT_VECTORISED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define GRADAUDIT_VECTORISED
#endif

namespace gradaudit::cpu {
namespace {

// Threads get work in pieces of this many scalars.
constexpr std::uint64_t kPiece = std::uint64_t{256} * kBuckets;
constexpr std::int64_t kReadAhead = 8 * kBuckets;

template <typename Number>
GRADAUDIT_SHARED Number load(const std::byte* numbers, int index) {
  Number number;
  std::memcpy(&number, numbers + index * sizeof number, sizeof number);
  return number;
}

// For each value of class_signs, the sign bits of a chunk's floats.
alignas(64) constexpr auto kFlips = [] {
  std::array<std::array<std::uint32_t, kChunk>, 256> flips{};
  for (unsigned signs = 0; signs < flips.size(); ++signs) {
    for (unsigned i = 0; i < kChunk; ++i) flips[signs][i] = signs >> i << 31U;
  }
  return flips;
}();

// Any tile, one scalar at a time. `values` is padded with zeros.
template <typename Value>
GRADAUDIT_SHARED void add_any_tile(const Value* values, std::uint64_t tile, int count,
                                   double mask_limit, Partial& partial) {
  const auto tile_class = static_cast<int>(tile % kClasses);
  const int shift = rotation(tile_class);
  for (int first = 0; first < count; first += kChunk) {
    const std::uint64_t chunk = tile * kChunksPerTile + first / kChunk;
    std::uint64_t products = 0;
    for (int i = 0; i < kChunk; ++i) products += word(values[first + i]) * multiplier(i);
    partial.totals.counts[Totals::kHash] += chunk_hash(products, chunk);
    const std::uint32_t negated =
        class_signs(tile_class, first / kChunk) ^ (chunk_sign(chunk) != 0 ? 0xFFU : 0);
    for (int i = first; i < std::min(first + kChunk, count); ++i) {
      partial.totals.add(values[i], tile * kBuckets + i, mask_limit,
                         (negated >> (i - first) & 1U) != 0 ? -1 : 1, partial.sketch[shift + i],
                         partial.mask_sketch[shift + i]);
    }
  }
}

// The usual tile, which has no mask, NaN or infinity, in loops that become vector code. Returns
// false, having added nothing, for any other. Squares of floats cannot leave the medium range.
GRADAUDIT_SHARED bool add_plain_tile(const std::byte* floats, std::uint64_t tile, int count,
                                     float mask_limit, Partial& partial) {
  if (count == kBuckets && has_avx512())
    return add_tile_with_avx512(floats, tile, mask_limit, partial);
  alignas(64) std::uint32_t words[kBuckets];
  std::uint32_t largest = 0;
  for (int i = 0; i < kBuckets; ++i) {
    const auto bits = load<std::uint32_t>(floats, i);
    largest = std::max(largest, bits & 0x7FFFFFFFU);
    words[i] = bits == 0x80000000U ? 0 : bits;
  }
  if (largest >= bits_as<std::uint32_t>(-mask_limit)) return false;

  // Two words at a time: low * a + high * b is pair * a + high * (b - a * 2^32).
  constexpr int kPairs = kChunk / 2;
  const auto* pairs = reinterpret_cast<const std::byte*>(words);
  const std::uint64_t first_chunk = tile * kChunksPerTile;
  alignas(64) std::uint64_t hashes[kChunksPerTile];
  for (int chunk = 0; chunk < kChunksPerTile; ++chunk) {
    std::uint64_t products = 0;
    for (int i = 0; i < kPairs; ++i) {
      const auto pair = load<std::uint64_t>(pairs, chunk * kPairs + i);
      products += pair * multiplier(2 * i) +
                  (pair >> 32U) * (multiplier(2 * i + 1) - (multiplier(2 * i) << 32U));
    }
    hashes[chunk] = chunk_hash(products, first_chunk + chunk);
  }
  partial.totals.counts[Totals::kHash] +=
      std::accumulate(hashes, hashes + (count + kChunk - 1) / kChunk, std::uint64_t{0});

  const auto tile_class = static_cast<int>(tile % kClasses);
  alignas(64) std::uint32_t signs[kChunksPerTile];
  for (int chunk = 0; chunk < kChunksPerTile; ++chunk) {
    signs[chunk] =
        class_signs(tile_class, chunk) ^ (chunk_sign(first_chunk + chunk) >> 31U) * 0xFFU;
  }
  double* buckets = &partial.sketch[rotation(tile_class)];
#pragma GCC unroll 32
  for (int chunk = 0; chunk < kChunksPerTile; ++chunk) {
    const std::uint32_t* flips = kFlips[signs[chunk]].data();
    double* squares = partial.squares[chunk % kRowsOfSquares].data();
#pragma omp simd
    for (int i = 0; i < kChunk; ++i) {
      const double value = bits_as<float>(words[chunk * kChunk + i] ^ flips[i]);
      buckets[chunk * kChunk + i] += value;
      squares[i] += value * value;
    }
  }
  partial.totals.largest = std::max<double>(partial.totals.largest, bits_as<float>(largest));
  return true;
}

// `stored` holds `count` scalars in logical order, from the start of `tile` on.
template <typename Format>
GRADAUDIT_VECTORISED void add_tiles(const std::byte* stored, std::uint64_t tile, std::int64_t count,
                                    Partial& partial) {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  constexpr std::size_t kTileBytes = kBuckets * sizeof(Bits);
  alignas(64) Value values[kBuckets];
  for (; count > 0; count -= kBuckets, stored += kTileBytes, ++tile) {
    const auto used = static_cast<int>(std::min<std::int64_t>(count, kBuckets));
    // The hardware's own prefetch stops at each page.
    for (std::size_t line = 0; count > kReadAhead && line < kTileBytes; line += 64) {
      __builtin_prefetch(stored + (kReadAhead - kBuckets) * sizeof(Bits) + line);
    }
    if constexpr (std::is_same_v<Bits, float>) {
      if (used == kBuckets && add_plain_tile(stored, tile, used, Format::kMaskLimit, partial)) {
        continue;
      }
    }
    for (int i = 0; i < used; ++i) values[i] = Format::decode(load<Bits>(stored, i), i);
    std::fill(values + used, values + kBuckets, Value{});
    if constexpr (std::is_same_v<Value, float>) {
      const auto* floats = reinterpret_cast<const std::byte*>(values);
      if (add_plain_tile(floats, tile, used, Format::kMaskLimit, partial)) continue;
    }
    add_any_tile(values, tile, used, Format::kMaskLimit, partial);
  }
}

template <typename Format>
void add_pieces(const Layout& layout, std::uint64_t begin, std::uint64_t end, Partial& partial) {
  constexpr std::size_t kSize = sizeof(typename Format::Bits);
  const std::uint64_t last = std::min(end * kPiece, layout.count);
  if (layout.dense()) {
    add_tiles<Format>(static_cast<const std::byte*>(layout.data) + begin * kPiece * kSize,
                      begin * kPiece / kBuckets, last - begin * kPiece, partial);
    return;
  }
  std::vector<std::byte> piece(std::min(kPiece, layout.count) * kSize);
  for (std::uint64_t first = begin * kPiece; first < last; first += kPiece) {
    const std::uint64_t count = std::min(kPiece, last - first);
    gather<kSize>(layout, first, count, piece.data());
    add_tiles<Format>(piece.data(), first / kBuckets, count, partial);
  }
}

void merge(const Partial& partial, Sums& sums) {
  for (int i = 0; i < Totals::kCounts; ++i) sums.totals.counts[i] += partial.totals.counts[i];
  for (int i = 0; i < Totals::kSquares; ++i) sums.totals.squares[i] += partial.totals.squares[i];
  for (const auto& row : partial.squares)
    sums.totals.squares[Totals::kMedium] += std::reduce(row.begin(), row.end());
  sums.totals.largest = std::max(sums.totals.largest, partial.totals.largest);
  for (int i = 0; i < kBuckets; ++i) {
    sums.sketch[i] += partial.sketch[i] + partial.sketch[i + kBuckets];
    sums.mask_sketch[i] += partial.mask_sketch[i] + partial.mask_sketch[i + kBuckets];
  }
}

}  // namespace

Fingerprint fingerprint(const View& view, const ParallelFor& parallel_for) {
  const Layout layout = scalar_layout(view);
  Sums sums{};
  std::mutex guard;
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    Partial partial;
    with_format(view.dtype,
                [&]<typename Format>(Format) { add_pieces<Format>(layout, begin, end, partial); });
    const std::scoped_lock lock(guard);
    merge(partial, sums);
  };
  const auto pieces = static_cast<std::int64_t>((layout.count + kPiece - 1) / kPiece);
  if (parallel_for && pieces > 1) {
    parallel_for(pieces, work);
  } else {
    work(0, pieces);
  }
  return finish(sums);
}

std::vector<std::byte> copy_values(const View& view) {
  const Layout layout = storage_layout(view);
  return with_format(view.dtype, [&]<typename Format>(Format) {
    constexpr std::size_t kSize = sizeof(typename Format::Bits);
    std::vector<std::byte> bytes(layout.count * kSize);
    gather<kSize>(layout, 0, layout.count, bytes.data());
    return bytes;
  });
}

}  // namespace gradaudit::cpu
