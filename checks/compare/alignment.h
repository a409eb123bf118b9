// Pairs the records of one step of two runs.
#pragma once

#include <span>
#include <vector>

#include "src/record.h"

namespace gradaudit {

// One side is null for a site that the other run never saw in this step.
struct Pair {
  const Record* reference = nullptr;
  const Record* candidate = nullptr;

  [[nodiscard]] const Record& either() const {
    return reference != nullptr ? *reference : *candidate;
  }
  [[nodiscard]] bool whole() const { return reference != nullptr && candidate != nullptr; }
};

struct Alignment {
  std::vector<Pair> pairs;             // In the reference's order of execution.
  std::vector<const Record*> surplus;  // Of sites that one run saw more often than the other.
};

// A site that both runs saw equally often is paired in order. Otherwise, as when checkpointing
// repeats a forward on one side, each record of the shorter list gets the nearest partner that
// keeps the order. With `reordered`, as by a compiler, activations and their gradients get the
// nearest partner in any order.
Alignment align(std::span<const Record> reference, std::span<const Record> candidate,
                bool reordered = false);

// In the same order.
bool have_same_sites(std::span<const Record> one, std::span<const Record> other);

}  // namespace gradaudit
