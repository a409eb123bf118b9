// Turns what differs into findings that say only what the records show.
#pragma once

#include "checks/compare/comparison.h"
#include "checks/compare/error_map.h"
#include "checks/report/finding.h"

namespace gradaudit {

// `fault` is one of `comparison`'s outcomes.
Finding describe_divergence(const Outcome& fault, const Comparison& comparison, bool has_graph);

Finding describe_failure(const Failure& failure, const Facts& facts);

void add_error_map(Finding& finding, const ErrorMap& map);

}  // namespace gradaudit
