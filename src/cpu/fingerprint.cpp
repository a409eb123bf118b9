#include "src/cpu/fingerprint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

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

// Threads get work in pieces of this many tiles.
constexpr std::uint64_t kTilesPerPiece = 256;

// Sketches are twice as long here, so that a rotated tile needs no wrap-around.
struct Partial {
  Totals totals{};
  alignas(64) std::array<double, std::size_t{2} * kBuckets> sketch{};
  alignas(64) std::array<double, std::size_t{2} * kBuckets> mask_sketch{};
};

// For each class, each scalar's sign as the top bit of a byte.
using ClassSigns = std::array<std::array<std::int8_t, kBuckets>, kClasses>;

const ClassSigns& class_sign_table() {
  static const ClassSigns table = [] {
    ClassSigns signs{};
    for (int tile_class = 0; tile_class < kClasses; ++tile_class) {
      for (int i = 0; i < kBuckets; ++i) {
        const bool negated = ((class_signs(tile_class, i / kChunk) >> (i % kChunk)) & 1U) != 0;
        signs[tile_class][i] = negated ? -1 : 0;
      }
    }
    return signs;
  }();
  return table;
}

// Copies `count` units of `size` bytes from logical position `first` on. memcpy allows any
// alignment.
template <std::size_t kSize>
void gather(const Layout& layout, std::uint64_t first, std::uint64_t count, void* to) {
  auto* out = static_cast<std::byte*>(to);
  constexpr auto kBytes = static_cast<std::int64_t>(kSize);
  while (count > 0) {
    std::uint64_t run = 0;
    const auto* in =
        static_cast<const std::byte*>(layout.data) + layout.offset(first, run) * kBytes;
    run = std::min(run, count);
    if (layout.strides[0] == 1) {
      std::memcpy(out, in, run * kSize);
    } else {
      for (std::int64_t i = 0; i < static_cast<std::int64_t>(run); ++i) {
        std::memcpy(out + i * kBytes, in + i * layout.strides[0] * kBytes, kSize);
      }
    }
    out += run * kSize;
    first += run;
    count -= run;
  }
}

template <typename Value>
GRADAUDIT_SHARED void hash_tile(const Value* values, std::uint64_t tile, int count,
                                Totals& totals) {
  decltype(word(Value{})) words[kBuckets];
  for (int i = 0; i < kBuckets; ++i) words[i] = word(values[i]);
  const int chunks = (count + kChunk - 1) / kChunk;
  std::uint64_t hash = 0;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    std::uint64_t products = 0;
    for (int i = 0; i < kChunk; ++i) products += words[chunk * kChunk + i] * multiplier(i);
    hash += chunk_hash(products, tile * kChunksPerTile + chunk);
  }
  totals.counts[Totals::kHash] += hash;
}

GRADAUDIT_SHARED void tile_signs(std::uint64_t tile, std::uint32_t* signs) {
  const std::int8_t* of_class = class_sign_table()[tile % kClasses].data();
  std::uint32_t of_chunk[kChunksPerTile];
  for (int chunk = 0; chunk < kChunksPerTile; ++chunk) {
    of_chunk[chunk] = chunk_sign(tile * kChunksPerTile + chunk);
  }
  for (int chunk = 0; chunk < kChunksPerTile; ++chunk) {
    std::fill_n(signs + std::ptrdiff_t{chunk} * kChunk, kChunk, of_chunk[chunk]);
  }
  for (int i = 0; i < kBuckets; ++i) {
    signs[i] ^= static_cast<std::uint32_t>(of_class[i]) & 0x80000000U;
  }
}

// The usual tile, which has no mask, NaN or infinity. Returns false, having added nothing, for
// any other. Squares of floats cannot leave the medium range.
GRADAUDIT_SHARED bool add_plain_tile(const float* values, const std::uint32_t* signs,
                                     float mask_limit, Totals& totals, double* buckets) {
  std::uint32_t largest = 0;
  for (int i = 0; i < kBuckets; ++i) {
    largest = std::max(largest, bits_as<std::uint32_t>(values[i]) & 0x7FFFFFFFU);
  }
  if (largest >= bits_as<std::uint32_t>(-mask_limit)) return false;

  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < kBuckets; ++i) {
    const double value = bits_as<float>(bits_as<std::uint32_t>(values[i]) ^ signs[i]);
    buckets[i] += value;
    squares += value * value;
  }
  totals.squares[Totals::kMedium] += squares;
  totals.largest = std::max<double>(totals.largest, bits_as<float>(largest));
  return true;
}

template <typename Format>
GRADAUDIT_VECTORISED void add_tiles(const Layout& layout, std::uint64_t begin, std::uint64_t end,
                                    Partial& partial) {
  using Value = typename Format::Value;
  alignas(64) typename Format::Bits bits[kBuckets] = {};
  alignas(64) Value values[kBuckets];
  alignas(64) std::uint32_t signs[kBuckets];
  for (std::uint64_t tile = begin; tile < end; ++tile) {
    const std::uint64_t first = tile * kBuckets;
    const auto count = static_cast<int>(std::min<std::uint64_t>(kBuckets, layout.count - first));
    gather<sizeof(bits[0])>(layout, first, count, bits);
    for (int i = 0; i < kBuckets; ++i) values[i] = Format::decode(bits[i], i);
    std::fill(values + count, values + kBuckets, Value{});

    hash_tile(values, tile, count, partial.totals);
    tile_signs(tile, signs);
    const int shift = rotation(static_cast<int>(tile % kClasses));
    if constexpr (std::is_same_v<Value, float>) {
      double* buckets = &partial.sketch[shift];
      if (add_plain_tile(values, signs, Format::kMaskLimit, partial.totals, buckets)) continue;
    }
    for (int i = 0; i < count; ++i) {
      partial.totals.add(values[i], first + i, Format::kMaskLimit, signs[i] != 0 ? -1 : 1,
                         partial.sketch[shift + i], partial.mask_sketch[shift + i]);
    }
  }
}

void merge(const Partial& partial, Sums& sums) {
  for (int i = 0; i < Totals::kCounts; ++i) sums.totals.counts[i] += partial.totals.counts[i];
  for (int i = 0; i < Totals::kSquares; ++i) sums.totals.squares[i] += partial.totals.squares[i];
  sums.totals.largest = std::max(sums.totals.largest, partial.totals.largest);
  for (int i = 0; i < kBuckets; ++i) {
    sums.sketch[i] += partial.sketch[i] + partial.sketch[i + kBuckets];
    sums.mask_sketch[i] += partial.mask_sketch[i] + partial.mask_sketch[i + kBuckets];
  }
}

}  // namespace

Fingerprint fingerprint(const View& view, const ParallelFor& parallel_for) {
  const Layout layout = scalar_layout(view);
  const std::uint64_t tiles = (layout.count + kBuckets - 1) / kBuckets;
  Sums sums{};
  std::mutex guard;
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    Partial partial;
    with_format(view.dtype, [&]<typename Format>(Format) {
      add_tiles<Format>(layout, begin * kTilesPerPiece, std::min(end * kTilesPerPiece, tiles),
                        partial);
    });
    const std::scoped_lock lock(guard);
    merge(partial, sums);
  };
  const auto pieces = static_cast<std::int64_t>((tiles + kTilesPerPiece - 1) / kTilesPerPiece);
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
