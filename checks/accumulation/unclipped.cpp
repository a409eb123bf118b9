#include "checks/accumulation/unclipped.h"

#include <algorithm>

#include "checks/compare/steps.h"

namespace gradaudit {

std::optional<Unclipped> run_unclipped(const Baseline& baseline, Runs& runs, const Step& typical) {
  // A power of two changes no rounding, until float16 underflows.
  const bool underflows = std::ranges::count(typical.records, DType::Float16, &Record::dtype) > 0;
  const auto run = [&](Role role, const char* purpose) {
    RunPlan plan = baseline.plan(role, purpose);
    plan.loss_factor = underflows ? 0x1p-14 : 0x1p-32;
    plan.stage = Stage::None;
    return runs.run(std::move(plan));
  };
  TracePtr whole = run(Role::Reference, "reference, with nothing to clip");
  TracePtr split = whole ? run(Role::Candidate, "candidate, with nothing to clip") : nullptr;
  if (!split) return std::nullopt;
  return Unclipped{std::move(whole), std::move(split), underflows ? 0.1 : coarsest_eps(typical)};
}

}  // namespace gradaudit
