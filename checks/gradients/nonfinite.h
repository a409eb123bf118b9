// Where the first NaN or infinity that reaches an update was made.
#pragma once

#include "checks/explain/explainer.h"

namespace gradaudit {

std::optional<Finding> find_nonfinite(const Trace& run, Explainer& explainer);

}  // namespace gradaudit
