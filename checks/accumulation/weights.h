// Faults of gradient accumulation in one step, each with its micro-batches' weights.
#pragma once

#include <optional>

#include "checks/accumulation/window.h"
#include "checks/report/finding.h"

namespace gradaudit {

struct BrokenSum {
  Finding finding;
  int micro_batch = 0;  // The first that was not simply added to the finding's parameter.
};

// Of a link that does not add.
Cause cause_of(Link link);

// If some gradient is not the sum of its own step's contributions.
std::optional<BrokenSum> check_sums(const std::vector<Window>& windows, int step);

// If the contributions make up the whole batch's gradient only with other weights than they have.
// `rounding` is the eps of the narrowest type that the step computes in.
std::optional<Finding> check_weights(const std::vector<Window>& windows,
                                     const std::vector<Window>& whole, int step, double rounding);

// For gradients that no weights give, as when a layer mixes samples: if the final ones still point
// the whole batch's way, and are off by nearly a factor of two or more.
std::optional<Finding> check_size(const std::vector<Window>& windows,
                                  const std::vector<Window>& whole, int step);

}  // namespace gradaudit
