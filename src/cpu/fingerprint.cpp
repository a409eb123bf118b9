#include "src/cpu/fingerprint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>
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
    return add_floats_with_avx512({floats, kBuckets * sizeof(float)}, tile, mask_limit, partial) >
           0;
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

// As many tiles as a kernel for that format takes at once.
template <typename Format>
GRADAUDIT_SHARED std::size_t add_run(std::span<const std::byte> stored, std::uint64_t tile,
                                     Partial& partial) {
  if (!has_avx512()) return 0;
  if constexpr (std::is_same_v<Format, format::BFloat16>) {
    return add_bfloats_with_avx512(stored, tile, Format::kMaskLimit, partial);
  } else if constexpr (std::is_same_v<typename Format::Bits, float>) {
    return add_floats_with_avx512(stored, tile, Format::kMaskLimit, partial);
  }
  return 0;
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
    while (const std::size_t done =
               add_run<Format>({stored, count * sizeof(Bits)}, tile, partial)) {
      count -= static_cast<std::int64_t>(done) * kBuckets;
      stored += done * kTileBytes;
      tile += done;
    }
    if (count == 0) return;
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

// In scalars. Where neighbouring rows share their cache lines, it has all rows of a few lines.
std::uint64_t piece_of(const Layout& layout, std::size_t size) {
  constexpr std::uint64_t kMostBytes = 4 << 20;
  if (!is_crosswise(layout)) return kPiece;
  const std::uint64_t row = layout.sizes[0];
  const std::uint64_t rows = std::min(kBytesAcross / size, layout.sizes[1]);
  if (rows * row * size <= kMostBytes) return (kPiece / (rows * row) + 1) * rows * row;
  return std::max(std::bit_floor(kMostBytes / size / row) * row, kPiece);
}

// A tile belongs to the piece in which it begins.
template <typename Format>
void add_pieces(const Layout& layout, std::uint64_t piece, std::uint64_t begin, std::uint64_t end,
                Partial& partial) {
  constexpr std::size_t kSize = sizeof(typename Format::Bits);
  const auto tile_from = [](std::uint64_t index) { return (index + kBuckets - 1) / kBuckets; };
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(
      layout.dense() ? 0 : std::min(piece + kBuckets, layout.count) * kSize);
  for (std::uint64_t first = begin * piece; first < end * piece; first += piece) {
    const std::uint64_t own = tile_from(first) * kBuckets;
    const std::uint64_t last = std::min(tile_from(first + piece) * kBuckets, layout.count);
    if (own >= last) continue;
    const std::byte* stored = static_cast<const std::byte*>(layout.data) + first * kSize;
    if (!layout.dense()) {
      gather<kSize>(layout, first, last - first, buffer.get());
      stored = buffer.get();
    }
    add_tiles<Format>(stored + (own - first) * kSize, own / kBuckets, last - own, partial);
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

Fingerprint sum_of_pieces(std::int64_t pieces, const ParallelFor& parallel_for,
                          const AddPieces& add) {
  Sums sums{};
  std::mutex guard;
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    Partial partial;
    add(begin, end, partial);
    const std::scoped_lock lock(guard);
    merge(partial, sums);
  };
  if (parallel_for && pieces > 1) {
    parallel_for(pieces, work);
  } else {
    work(0, pieces);
  }
  return finish(sums);
}

Fingerprint fingerprint(const View& view, const ParallelFor& parallel_for) {
  const Layout layout = scalar_layout(view);
  const std::uint64_t piece = piece_of(layout, info(info(view.dtype).scalar).size);
  const auto pieces = static_cast<std::int64_t>((layout.count + piece - 1) / piece);
  return sum_of_pieces(pieces, parallel_for,
                       [&](std::int64_t begin, std::int64_t end, Partial& partial) {
                         with_format(view.dtype, [&]<typename Format>(Format) {
                           add_pieces<Format>(layout, piece, begin, end, partial);
                         });
                       });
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
