// Two runs that are clipped to one norm agree whatever factor lies between their gradients.
#pragma once

#include "checks/runs/baseline.h"

namespace gradaudit {

// Both runs again, with gradients so small that nothing clips them.
struct Unclipped {
  TracePtr whole;
  TracePtr split;
  double rounding = 0;  // How far the small gradients' rounding may move a weight.
};

// Nothing if the runner cannot make such runs.
std::optional<Unclipped> run_unclipped(const Baseline& baseline, Runs& runs, const Step& typical);

}  // namespace gradaudit
