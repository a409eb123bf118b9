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

}  // namespace gradaudit
