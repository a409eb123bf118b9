#include "checks/runs/stored.h"

#include <utility>

namespace gradaudit {

Runner stored_runs(Trace reference, Trace candidate, StoredNoise noise) {
  return [reference = std::optional(std::move(reference)),
          candidate = std::optional(std::move(candidate)),
          noise = std::move(noise)](const RunPlan& plan) mutable -> std::optional<Trace> {
    if (plan.jitter) return noise ? noise(plan.jitter->number) : std::nullopt;
    if (plan.role == Role::Bare || plan.inquiry || !plan.keep.empty() || !plan.is_as_written())
      return std::nullopt;
    return std::exchange(plan.role == Role::Reference ? reference : candidate, std::nullopt);
  };
}

}  // namespace gradaudit
