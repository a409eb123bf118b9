#include "checks/report/finding.h"

#include <cmath>
#include <limits>

namespace gradaudit {

Json number(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "nan";
  return value > 0 ? "inf" : "-inf";
}

When Finding::when() const {
  return {step.value_or(std::numeric_limits<int>::max()), place};
}

}  // namespace gradaudit
