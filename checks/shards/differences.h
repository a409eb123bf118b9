// Files what sets two numbers of ranks apart, as findings or obstacles.
#pragma once

#include "checks/audit.h"
#include "checks/shards/runs.h"

namespace gradaudit {

// Parameters that were not compared.
void file_unmatched(Audit& audit);

// Returns whether the sides start from other weights, which makes noise runs useless.
bool file_other_start(Audit& audit, const JoinedRuns& runs);

void file_difference(Audit& audit, const JoinedRuns& runs, const Root& root);

}  // namespace gradaudit
