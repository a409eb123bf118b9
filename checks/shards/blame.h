// Says why a joined tensor is not the reference's.
#pragma once

#include <functional>

#include "checks/compare/comparison.h"
#include "checks/report/finding.h"
#include "checks/shards/splits.h"

namespace gradaudit {

// Runs the candidate again, up to the step of the fault.
using LinesOf = std::function<RankLines(int rank)>;

// A finding for the gradients of the fault's step, if they are not reduced or are scaled.
std::optional<Finding> blame_reduction(const Trace& candidate, const Comparison& comparison,
                                       const Outcome& fault, const LinesOf& lines_of);

void blame_stray(const Stray& stray, Finding& finding);

}  // namespace gradaudit
