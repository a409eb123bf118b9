// How large an error a comparison would have shown.
#pragma once

#include <vector>

#include "checks/compare/comparison.h"
#include "checks/report/gap.h"

namespace gradaudit {

struct WeakSite {
  Site site;
  double limit = 0;
};

// The relative error that half of the compared gradients (or else updates, or values) would have
// shown. If some steps were judged locally, it is of those, and of the gradients that they compute.
double measure_sensitivity(const Comparison& comparison);

// The sites whose limit is over ten times `sensitivity` in each of those steps, the weakest first.
std::vector<WeakSite> weakest_sites(const Comparison& comparison, double sensitivity);

// What the sensitivity does not hold for.
std::vector<Gap> beyond_sensitivity(const Comparison& comparison);

}  // namespace gradaudit
