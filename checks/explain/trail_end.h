// The line to report where a walk back through the tapes ends without a cause.
#pragma once

#include "checks/explain/diagnosis.h"

namespace gradaudit {

// That of the scene's own op.
Diagnosis trail_end(const Scene& scene);

// That of an op which only one run applies to the tensor, if there is one.
MaybeDiagnosis at_extra_writer(const Scene& read);

// That of the candidate's writer, if the reference has made the tensor by another op.
Diagnosis at_other_writers(const Scene& read);

}  // namespace gradaudit
