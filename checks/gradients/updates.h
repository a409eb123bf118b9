// Whether the gradients of one run reach its parameters.
#pragma once

#include "checks/report/casebook.h"
#include "src/trace.h"

namespace gradaudit {

// Files `not_optimized`, and notes on parameters that have no optimizer or no gradient.
void file_unoptimized(const Trace& run, Casebook& casebook);

// Files `update_lost`.
void file_lost_updates(const Trace& run, Casebook& casebook);

}  // namespace gradaudit
