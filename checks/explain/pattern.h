// Says in which way a tensor is wrong, from what local judging measured.
#pragma once

#include "checks/compare/local.h"
#include "checks/report/finding.h"

namespace gradaudit {

void add_pattern(const LocalJudgement& judgement, Finding& finding);

}  // namespace gradaudit
