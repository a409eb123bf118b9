// The line to report where a walk back through the tapes ends without a cause.
#pragma once

#include "checks/explain/diagnosis.h"

namespace gradaudit {

// That of the scene's own op.
Diagnosis trail_end(const Scene& scene);

// That of an op which only one run applies to the tensor, or else of the candidate's writer, if the
// reference has made it by another op. `arrival` is `read` before any copy was skipped on one side.
Diagnosis trail_end_at_writers(const Scene& arrival, const Scene& read);

}  // namespace gradaudit
