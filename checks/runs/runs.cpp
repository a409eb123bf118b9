#include "checks/runs/runs.h"

namespace gradaudit {
namespace {

constexpr int kMostAttempts = 3;

}  // namespace

TracePtr Runs::run(RunPlan plan) {
  TracePtr trace;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (trace) grow_for(*trace);
    complete(plan);
    std::optional<Trace> answer = runner_(plan);
    if (!answer) break;
    trace = std::make_shared<const Trace>(std::move(*answer));
    if (trace->lost == 0 && trace->lost_values == 0 && trace->tape.lost == 0) break;
  }
  return trace;
}

void Runs::expect(RunPlan plan) const {
  complete(plan);
  if (herald_) herald_(plan);
}

void Runs::complete(RunPlan& plan) const {
  plan.shares_batches = shares_batches_;
  plan.limits = limits_;
  plan.limits.values_on_host = plan.keep_step && !plan.anchoring;
  if (plan.tape_from) plan.tape_records = tape_records_;
  if (plan.anchoring) plan.limits.value_bytes = 0;  // Thousands of probes would each take that.
}

void Runs::grow_for(const Trace& overflowed) {
  // With a margin, since a candidate may see more than its reference.
  if (overflowed.lost > 0) limits_.records = (limits_.records + overflowed.lost) * 5 / 4;
  if (overflowed.tape.lost > 0) tape_records_ = (tape_records_ + overflowed.tape.lost) * 5 / 4;
  for (const Step& step : overflowed.steps) {
    std::map<std::pair<int, int>, std::size_t> replays;  // Of each captured probe.
    for (const Record& record : step.records) {
      if (record.graph == 0) continue;
      const std::size_t count = ++replays[{record.graph, record.order}];
      limits_.value_replays = std::max(limits_.value_replays, count);
    }
  }
}

}  // namespace gradaudit
