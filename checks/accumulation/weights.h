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

// If an optimizer finds no gradient, or zeros, where the micro-batches had left one.
std::optional<BrokenSum> check_cleared(const std::vector<Window>& windows, int step);

// If the contributions make up the whole batch's gradient only with other weights than they have.
// `rounding` is the eps of the narrowest type that the step computes in.
std::optional<Finding> check_weights(const std::vector<Window>& windows,
                                     const std::vector<Window>& whole, int step, double rounding);

// Whether the contributions add up to a multiple of the whole batch's gradient, and what follows
// evens that out while it rescales the whole batch's too. That is so if both runs are clipped, and
// also if the candidate rightly divides at the end.
bool may_hide_factor(const std::vector<Window>& windows, const std::vector<Window>& whole,
                     double rounding);

// Whether either run rescales its sums otherwise than a GradScaler does.
bool may_be_clipped(const std::vector<Window>& windows, const std::vector<Window>& whole);

// By what share weights differ.
struct Shift {
  double largest = 0;
  double typical = 0;  // The root mean square.
  double common = 0;   // Of the multiple that all share.
};

// How they move if `other` stands for the whole batch. Infinite if only one of the two has a fit.
Shift shift_of_weights(const std::vector<Window>& windows, const std::vector<Window>& whole,
                       const std::vector<Window>& other);

// How far they are from the right ones.
Shift departure_of_weights(const std::vector<Window>& windows, const std::vector<Window>& whole);

// The share by which a weight must be off for `check_weights` to find it. Nothing without a fit.
std::optional<double> resolution_of(const std::vector<Window>& windows,
                                    const std::vector<Window>& whole, double rounding);

// Whether some weights of the contributions give the whole batch's gradient.
bool has_fit(const std::vector<Window>& windows, const std::vector<Window>& whole);

// For gradients that no weights give, as when a layer mixes samples: if the final ones still point
// the whole batch's way, and are off by nearly a factor of two or more.
std::optional<Finding> check_size(const std::vector<Window>& windows,
                                  const std::vector<Window>& whole, int step);

}  // namespace gradaudit
