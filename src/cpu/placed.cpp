#include "src/cpu/placed.h"

#include <algorithm>
#include <mutex>

#include "src/scalar.h"

namespace gradaudit::cpu {
namespace {

constexpr std::uint64_t kPiece = 1U << 16U;  // Scalars.

void add_to(Sums& sums, const Sums& part) {
  for (int i = 0; i < Totals::kCounts; ++i) sums.totals.counts[i] += part.totals.counts[i];
  for (int i = 0; i < Totals::kSquares; ++i) sums.totals.squares[i] += part.totals.squares[i];
  sums.totals.largest = std::max(sums.totals.largest, part.totals.largest);
  for (int i = 0; i < kBuckets; ++i) {
    sums.sketch[i] += part.sketch[i];
    sums.mask_sketch[i] += part.mask_sketch[i];
  }
}

}  // namespace

Fingerprint fingerprint(const View& view, const Placement& placement,
                        const ParallelFor& parallel_for) {
  const PlacedView placed = placed_view(view, placement);
  Sums sums{};
  std::mutex guard;
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    Sums part{};
    const auto add = [&part](int bucket, double sum, double mask_sum) {
      part.sketch[bucket] += sum;
      part.mask_sketch[bucket] += mask_sum;
    };
    with_format(view.dtype, [&]<typename Format>(Format) {
      for (std::uint64_t i = begin * kPiece; i < std::min(end * kPiece, placed.count); ++i)
        placed.read<Format>(i, part.totals, add);
    });
    const std::scoped_lock lock(guard);
    add_to(sums, part);
  };
  const auto pieces = static_cast<std::int64_t>((placed.count + kPiece - 1) / kPiece);
  if (parallel_for && pieces > 1) {
    parallel_for(pieces, work);
  } else {
    work(0, pieces);
  }
  return finish(sums);
}

}  // namespace gradaudit::cpu
