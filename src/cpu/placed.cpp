#include "src/cpu/placed.h"

#include <algorithm>

#include "src/cpu/partial.h"
#include "src/scalar.h"

namespace gradaudit::cpu {
namespace {

constexpr std::uint64_t kPiece = 1U << 16U;  // Scalars.

}  // namespace

Fingerprint fingerprint(const View& view, const Placement& placement,
                        const ParallelFor& parallel_for) {
  const PlacedView placed = placed_view(view, placement);
  const auto pieces = static_cast<std::int64_t>((placed.count + kPiece - 1) / kPiece);
  return sum_of_pieces(
      pieces, parallel_for, [&](std::int64_t begin, std::int64_t end, Partial& part) {
        const auto add = [&part](int bucket, double sum, double mask_sum) {
          part.sketch[bucket] += sum;
          part.mask_sketch[bucket] += mask_sum;
        };
        with_format(view.dtype, [&]<typename Format>(Format) {
          for (std::uint64_t i = begin * kPiece; i < std::min(end * kPiece, placed.count); ++i)
            placed.read<Format>(i, part.totals, add);
        });
      });
}

}  // namespace gradaudit::cpu
