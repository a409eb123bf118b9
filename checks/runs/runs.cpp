#include "checks/runs/runs.h"

namespace gradaudit {
namespace {

constexpr int kMostAttempts = 3;

}  // namespace

TracePtr Runs::run(RunPlan plan) {
  if (plan.role == Role::Reference) plan.variant = variant_;
  for (int attempt = 1;; ++attempt) {
    plan.limits = limits_;
    auto trace = std::make_shared<const Trace>(runner_(plan));
    if ((trace->lost == 0 && trace->lost_values == 0) || attempt == kMostAttempts) return trace;
    // With a margin, since a candidate may see more than its reference.
    if (trace->lost > 0) limits_.records = (limits_.records + trace->lost) * 5 / 4;
    for (const Step& step : trace->steps) {
      std::map<std::pair<int, int>, std::size_t> replays;  // Of each captured probe.
      for (const Record& record : step.records) {
        if (record.graph == 0) continue;
        const std::size_t count = ++replays[{record.graph, record.order}];
        limits_.value_replays = std::max(limits_.value_replays, count);
      }
    }
  }
}

}  // namespace gradaudit
