// Adds the ranks' fingerprints up to those of whole tensors.
#pragma once

#include <span>
#include <vector>

#include "src/trace.h"

namespace gradaudit {

// In `Trace::unreadable`, for shards that do not make up a tensor of the reference's shape.
inline constexpr const char* kUnplaced = "a shard whose place in the whole tensor is unknown";

struct Piece {
  int rank = 0;
  const Record* record = nullptr;
};

// The ranks that should hold the same numbers, because they have the same placement.
using Copies = std::vector<Piece>;

// The ranks' shares become the result's `ranks`. Of copies that differ, those count that are
// furthest from the `reference`, if one is given. What is within `least_error` of it counts as
// equal.
Trace join_ranks(std::vector<Trace> shares, const Trace* reference = nullptr,
                 double least_error = 0);

// Of a site's first tensor in a step, or without a step, in the start.
std::vector<Copies> pieces_of(const Trace& joined, const Site& site, std::optional<int> step);

// A piece's part in the whole tensor's sketch.
Sketch weighted_sketch(const Record& piece);

}  // namespace gradaudit
