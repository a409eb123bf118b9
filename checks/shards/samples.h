// Whether the ranks together were fed the reference's samples.
#pragma once

#include <optional>
#include <string>

#include "checks/report/finding.h"
#include "src/trace.h"

namespace gradaudit {

struct Samples {
  bool are_split = false;  // Whether ranks were fed different ones.
  std::optional<Finding> difference;
  bool are_repeated = false;  // Then the difference is a mistake, and no other choice of data.
};

// Of two joined runs, by the counts and the sums of squares of what their first modules got.
Samples compare_samples(const Trace& reference, const Trace& candidate, int step);

// Two ranks that computed the very same in every step. No layout has a use for that, though the
// gradients are right if the reference has read no more.
std::optional<Finding> find_repeated_work(const Trace& candidate);

}  // namespace gradaudit
