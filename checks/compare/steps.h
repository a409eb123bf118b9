// What the records of one run say of a step.
#pragma once

#include "src/trace.h"

namespace gradaudit {

// The eps of the narrowest type that a step computes in.
double coarsest_eps(const Step& step);

// Whether a record of the step is data: an input without a gradient, before any module has
// returned.
bool is_fed(const Record* record, const Step& step);

// Whether some parameter's gradient has a NaN or an infinity.
bool overflows(const Step& step);

// The names of the state that the step changed.
std::set<std::string_view> moved_in(const Trace& trace, const Step& step);

// Whether an optimizer's parameters were read after the step, and none had changed.
bool makes_no_update(const Trace& trace, const Step& step);

// Whether the first run updated in this step, and the second did not, or the other way round, and
// an overflow that rounding may have decided is why. A GradScaler skips such an update.
bool skip_differently(const Trace& reference, const Trace& other, int step);

// Whether two runs of one loop saw the same tensors in the same order. It is far quicker than a
// comparison, which may yet find equal runs where this does not.
bool are_identical(const Trace& one, const Trace& other);

}  // namespace gradaudit
