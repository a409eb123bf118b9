#include "checks/runs/lockstep.h"

#include "src/store/transport.h"

namespace gradaudit {

bool is_same_run(RunPlan one, RunPlan other) {
  for (RunPlan* plan : {&one, &other}) {
    plan->purpose.clear();
    plan->keep.clear();
    plan->keep_step.reset();
    plan->limits = {};
  }
  return pack(one) == pack(other);
}

Trace digest(const Config& config, const Trace& trace) {
  const bool with_sums = config.has(Check::Accumulation);
  const auto shared = [&](const std::vector<Record>& records) {
    std::vector<Record> kept;
    for (const Record& record : records) {
      const Kind kind = record.site.kind;
      const bool is_replica =
          kind == Kind::State && trace.facts.replicas.contains(record.site.name);
      const bool is_term = with_sums && is_parameter_gradient(kind);
      if (!is_replica && !is_term && kind != Kind::FinalGrad) continue;
      Record& copy = kept.emplace_back(record);
      copy.values.reset();
      copy.shelved.reset();
      if (!is_term)
        copy.fingerprint = {.hash = record.fingerprint.hash,
                            .norm = record.fingerprint.norm,
                            .largest = record.fingerprint.largest};
    }
    return kept;
  };
  Trace small;
  small.facts.rank = trace.facts.rank;
  small.facts.replicas = trace.facts.replicas;
  small.facts.optimized = trace.facts.optimized;
  small.start = shared(trace.start);
  for (const Step& step : trace.steps) small.steps.push_back({step.index, shared(step.records)});
  return small;
}

}  // namespace gradaudit
