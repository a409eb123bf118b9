#include "checks/explain/final_gradients.h"

#include <algorithm>
#include <map>

#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

std::map<std::string_view, const Record*> last_sums(const Step& step) {
  std::map<std::string_view, const Record*> sums;
  for (const Record& record : step.records) {
    if (record.site.kind == Kind::AccumulatedGrad) sums[record.site.name] = &record;
  }
  return sums;
}

// Nothing if a run cannot be made, or has no backward in that step.
std::optional<Record> first_loss(const Baseline& baseline, Runs& runs, Role role, int index) {
  RunPlan plan =
      baseline.plan(role, role == Role::Reference ? "eager's loss" : "the candidate's loss");
  plan.last_step = index;
  plan.probe_losses = true;
  const TracePtr trace = runs.run(std::move(plan));
  const Step* step = trace ? trace->find_step(index) : nullptr;
  if (step == nullptr) return std::nullopt;
  const auto loss = std::ranges::find(step->records, Site{kLoss, Kind::Value}, &Record::site);
  return loss == step->records.end() ? std::nullopt : std::optional(*loss);
}

// Dynamo does not look for hooks on a module that had none when it was compiled.
void name_new_hook(const Tape& eager, int step, Finding& finding) {
  const Timeline timeline(eager);
  std::optional<Site> output;
  for (const Moment& moment : timeline.moments()) {
    const Op& op = *moment.op;
    if (!moment.in(step)) continue;
    if (op.in_backward) return;
    if (op.probe && op.probe->kind == Kind::Value) output = op.probe;
    if (op.probe || !op.in_hook || !find_calls(timeline, step - 1, op).empty()) continue;
    // All that was measured is of a later tensor.
    std::erase_if(finding.details, [](const Detail& detail) {
      return detail.label == "values" || detail.label == "within";
    });
    for (const char* key : {"reference", "candidate", "limit", "values"})
      finding.evidence.erase(key);
    finding.relative_error.reset();
    finding.measure.clear();
    finding.site = std::move(output);
    finding.source = op.source;
    finding.message = concat("from this step on, eager runs ", op.name,
                             " in a forward hook here, and the compiled result differs");
    finding.fix =
        "register hooks before the first compiled call, or set "
        "torch._dynamo.config.skip_nnmodule_hook_guards to False";
    return;
  }
}

}  // namespace

Root at_input_grad(const Root& root) {
  const Outcome& first = *root.outcome;
  if (first.site().kind != Kind::ParamGrad) return root;
  const std::size_t dot = first.site().name.rfind('.');
  const std::string module = dot == std::string::npos ? "model" : first.site().name.substr(0, dot);
  for (const Outcome& outcome : root.side->comparison.outcomes) {
    if (outcome.step == first.step && outcome.faulty() && outcome.site().kind == Kind::InputGrad &&
        base_name(outcome.site()) == module && outcome.is_local == first.is_local) {
      return {root.side, &outcome};
    }
  }
  return root;
}

Root nearest_the_loss(const Root& root, const Trace& reference) {
  const Outcome& first = *root.outcome;
  const Step* expected = reference.find_step(first.step);
  const Step* got = root.side->trace->find_step(first.step);
  if (first.before_step || expected == nullptr || got == nullptr) return root;
  std::map<std::string_view, const Outcome*> faults;
  for (const Outcome& outcome : root.side->comparison.outcomes) {
    if (outcome.step == first.step && !outcome.before_step && outcome.faulty() &&
        outcome.site().kind == first.site().kind) {
      faults.emplace(outcome.site().name, &outcome);
    }
  }
  if (!faults.contains(first.site().name) || first.site().kind == Kind::Value) return root;
  // Clipping by the total norm passes one gradient's error on to all, but only after their sums.
  const auto wholes = last_sums(*expected);
  const auto sums = last_sums(*got);
  const auto has_right_sum = [&](const Outcome& fault) {
    const auto whole = wholes.find(fault.site().name);
    const auto sum = sums.find(fault.site().name);
    return whole != wholes.end() && sum != sums.end() &&
           distance(whole->second->fingerprint, sum->second->fingerprint).relative() <= fault.limit;
  };
  if (!wholes.contains(first.site().name)) return root;
  for (const Record& record : expected->records) {
    const auto fault = faults.find(record.site.name);
    if (record.site.kind == Kind::ParamGrad && fault != faults.end() &&
        !has_right_sum(*fault->second)) {
      return {root.side, fault->second};
    }
  }
  return root;
}

void explain_by_loss(const Baseline& baseline, Runs& runs, Finding& finding) {
  const int step = finding.step.value_or(0);
  const std::optional<Record> expected = first_loss(baseline, runs, Role::Reference, step);
  const std::optional<Record> got =
      expected ? first_loss(baseline, runs, Role::Bare, step) : std::nullopt;
  if (!expected || !got) return;
  const double error = distance(expected->fingerprint, got->fingerprint).relative();
  finding.evidence["loss_error"] = number(error);
  if (error <= std::max(1e-4, 4 * coarsest_eps(*baseline.reference->find_step(step)))) return;
  finding.cause = Cause::WrongForward;
  finding.message =
      concat("the loss is off by ", scientific(error),
             ", so the fault is in the forward; without probes, no layer of it is seen");
  finding.source.reset();
  finding.evidence.erase("aten_nodes");
  std::erase_if(finding.details, [](const Detail& detail) { return detail.label == "nodes"; });
}

void explain_by_hooks(const Baseline& baseline, Explainer& explainer, Finding& finding) {
  const int step = finding.step.value_or(0);
  if (baseline.bare.trace->facts.compilation.graphs == 0 || step == 0) return;
  if (const Tape* eager = explainer.tape(Role::Reference, step))
    name_new_hook(*eager, step, finding);
}

}  // namespace gradaudit
