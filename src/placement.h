// Where a rank's tensor lies in a whole one. Fingerprints by those positions add up over the ranks.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "src/sums.h"
#include "src/view.h"

namespace gradaudit {

// Neighbouring indices of one dimension of the whole tensor.
struct Segment {
  std::int64_t start = 0;
  std::int64_t size = 0;

  auto operator<=>(const Segment&) const = default;
};

struct Placement {
  Shape whole;
  std::vector<std::vector<Segment>> segments;  // For each dimension, in the order of the shard's.
  // A partial tensor is one of several terms, each of which enters the whole with this weight.
  int term = 0;
  int terms = 1;
  double weight = 1;

  // Of a tensor that is all there.
  static Placement of_whole(const Shape& shape);

  [[nodiscard]] Shape shape() const;  // The shard's.

  // Whether each segment lies within the whole, and there are no more than a kernel takes.
  [[nodiscard]] bool is_valid() const;

  auto operator<=>(const Placement&) const = default;
};

// A shard as scalars. It is plain data, so that a kernel can take it by value.
struct PlacedView {
  static constexpr int kMostSegments = 128;

  struct Axis {
    std::uint64_t size;
    std::int64_t stride;
    std::uint64_t whole_stride;
    int first_segment;
  };

  // What is added to the shard's indices below `end`.
  struct Shift {
    std::uint64_t end;
    std::int64_t by;
  };

  const void* data;
  std::uint64_t count;
  int dims;
  Axis axes[kMaxViewDims + 1];  // Innermost first.
  Shift shifts[kMostSegments + 1];

  // Takes in the shard's `number`th scalar. `add(bucket, sum, mask_sum)` gets its part in the
  // sketches. The hash is a sum over scalars and not chunks, so it adds up across any cut.
  template <typename Format, typename Add>
  GRADAUDIT_SHARED void read(std::uint64_t number, Totals& totals, Add add) const {
    std::int64_t offset = 0;
    std::uint64_t index = 0;
    for (int dim = 0; dim < dims; ++dim) {
      const Axis& axis = axes[dim];
      const std::uint64_t outer = dim + 1 < dims ? number / axis.size : 0;
      const std::uint64_t within = number - outer * axis.size;
      const Shift* shift = shifts + axis.first_segment;
      while (within >= shift->end) ++shift;
      offset += static_cast<std::int64_t>(within) * axis.stride;
      index += (within + shift->by) * axis.whole_stride;
      number = outer;
    }
    const auto value = Format::decode(static_cast<const typename Format::Bits*>(data)[offset],
                                      static_cast<int>(index % 2));
    const auto place = static_cast<int>(index % kBuckets);
    const auto tile_class = static_cast<int>(index / kBuckets % kClasses);
    const bool of_class = ((class_signs(tile_class, place / kChunk) >> (place % kChunk)) & 1U) != 0;
    const double sign = of_class != (chunk_sign(index / kChunk) != 0) ? -1 : 1;
    double sum = 0;
    double mask_sum = 0;
    totals.add(value, index, Format::kMaskLimit, sign, sum, mask_sum);
    totals.counts[Totals::kHash] += chunk_hash(word(value), index);
    add((place + rotation(tile_class)) % kBuckets, sum, mask_sum);
  }
};

// Throws unless the placement is valid and has the view's shape.
PlacedView placed_view(const View& view, const Placement& placement);

}  // namespace gradaudit
