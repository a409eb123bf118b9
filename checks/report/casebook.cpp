#include "checks/report/casebook.h"

namespace gradaudit {

bool is_allowed(const Config& config, const Finding& finding) {
  return finding.cause && allows(config, *finding.cause, finding.site ? finding.site->name : "");
}

const Finding* first_fault(const Config& config, const Casebook& casebook) {
  const Finding* first = nullptr;
  for (const Finding& finding : casebook.findings) {
    if (is_allowed(config, finding)) continue;
    if (first == nullptr || finding.when() < first->when()) first = &finding;
  }
  return first;
}

}  // namespace gradaudit
