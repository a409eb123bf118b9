// Follows a difference back through two op tapes to where it starts.
#pragma once

#include "checks/compare/comparison.h"
#include "checks/explain/diagnosis.h"

namespace gradaudit {

// The occurrences say which of the site's records in its step the fault's are, from 0. Nothing if
// the taped runs do not show the fault.
MaybeDiagnosis walk_back(const Outcome& fault, int reference_occurrence, int candidate_occurrence,
                         const Tape& reference, const Tape& candidate);

}  // namespace gradaudit
