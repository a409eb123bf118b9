// Turns the trials of custom functions into findings and gaps.
#pragma once

#include "checks/report/report.h"
#include "src/inquiry.h"

namespace gradaudit {

bool has_wrong_derivative(const TriedFunction& function);

// Files what is wrong, what was confirmed and what could not be told. Returns the last.
std::vector<Gap> file_derivatives(const Config& config, const TriedFunction& function,
                                  Casebook& casebook);

// The report of one function, outside any loop.
Report report_on(const Config& config, const TriedFunction& function, const std::string& device);

}  // namespace gradaudit
