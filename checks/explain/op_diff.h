// Eager's ops beside the candidate's, around the line that a finding names.
#pragma once

#include "checks/report/finding.h"
#include "src/tape.h"

namespace gradaudit {

// Rows of {"eager": op, "candidate": op}, in the order of execution; a side that lacks the op is
// null. Empty if neither run has an op from that line in the step.
Json diff_ops(const Tape& eager, const Tape& candidate, int step, const Source& line);

}  // namespace gradaudit
