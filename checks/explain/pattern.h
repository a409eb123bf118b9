// Says in which way a tensor is wrong, from what local judging measured.
#pragma once

#include "checks/compare/local.h"
#include "checks/report/finding.h"

namespace gradaudit {

// "0.5% too large", "zero", "2 times the right value". Within `blur`, a factor is called 0 or -1.
std::string in_words(double factor, double blur);

// "row 3", "rows 3 to 9". `indices` are the first of `count`.
std::string name_indices(const std::string& noun, const std::vector<std::int64_t>& indices,
                         std::int64_t count);

void add_pattern(const LocalJudgement& judgement, Finding& finding);

}  // namespace gradaudit
