// Plans and traces on their way between processes of one gradaudit. This form is never stored.
#pragma once

#include <string>
#include <string_view>

#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

std::string pack(const RunPlan& plan);
RunPlan unpack_plan(std::string_view bytes);

// With its tape and kept values, but not the digests of other ranks.
std::string pack(const Trace& trace);
Trace unpack_trace(std::string_view bytes);

}  // namespace gradaudit
