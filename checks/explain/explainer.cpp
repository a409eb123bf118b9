#include "checks/explain/explainer.h"

#include <algorithm>

#include "checks/causes/causes.h"
#include "checks/compare/values.h"
#include "checks/explain/divergence.h"
#include "checks/explain/op_diff.h"
#include "checks/explain/pattern.h"
#include "checks/explain/walk.h"
#include "src/text.h"

namespace gradaudit {
namespace {

std::span<const Record> records_at(const Outcome& fault, const Trace& trace) {
  if (fault.before_step) return trace.start;
  const Step* step = trace.find_step(fault.step);
  return step == nullptr ? std::span<const Record>() : step->records;
}

// How many records of the same site come before this one in its step.
int occurrence(const Outcome& fault, const Record* record, const Trace& trace) {
  if (record == nullptr) return 0;
  const auto same_site = [record](const Record& other) { return other.site == record->site; };
  return static_cast<int>(std::count_if(records_at(fault, trace).data(), record, same_site));
}

const Record* find_occurrence(const Outcome& fault, int earlier, const Trace& trace) {
  for (const Record& record : records_at(fault, trace)) {
    if (record.site == fault.site() && earlier-- == 0) return &record;
  }
  return nullptr;
}

// Probes change timing and fusion, so each candidate run may show a fault that the other hides.
void add_probe_effect(const Root& root, const Baseline& baseline, Finding& finding) {
  const auto& outcomes = root.side->comparison.outcomes;
  // Without noise runs, later steps than the anchors' are not judged.
  const Outcome* of_bare = baseline.bare.comparison.first_fault();
  const bool in_bare =
      of_bare != nullptr && (!root.outcome->is_local || of_bare->step <= root.outcome->step);
  const bool in_probed = baseline.probed.comparison.first_fault() != nullptr;
  const bool bare_could_see = std::ranges::any_of(outcomes, [](const Outcome& outcome) {
    return outcome.faulty() && outcome.site().kind == Kind::State;
  });
  finding.evidence["with_probes"] = in_probed;
  finding.evidence["without_probes"] = in_bare;
  if (!in_probed) {
    finding.details.push_back({"probes", "only the run without probes shows this fault"});
  } else if (!in_bare && bare_could_see && !baseline.bare.trace->facts.failure) {
    finding.details.push_back({"probes", "only the run with probes shows this fault"});
  } else if (in_bare && root.side == &baseline.bare) {
    finding.details.push_back({"probes", "the run with probes goes wrong only at a later step"});
  }
}

bool has_use_for_tapes(const Baseline& baseline, const Root& root) {
  if (baseline.pairing.whole_batch) return false;  // Its ops are other ones by design.
  // Taped runs are not compiled, so of a compiled loop they show only faults of its own graphs.
  const Facts& facts = root.side->trace->facts;
  const bool only_compiled = facts.compilation.graphs > 0 && facts.replays.empty();
  return !(root.outcome->before_step || only_compiled || baseline.pairing.compiles_same_loop);
}

// With a step on each side of the fault where there is no earlier one, to see what changes.
RunPlan tape_plan(const Baseline& baseline, Role role, int step) {
  RunPlan plan =
      baseline.plan(role, role == Role::Reference ? "eager's ops" : "the candidate's ops");
  plan.last_step = std::max(step, 1);
  plan.tape_captures = true;
  plan.tape_from = std::max(step - 1, 0);
  plan.stage = Stage::None;
  return plan;
}

bool has_use_for_values(const Outcome& fault) {
  return fault.mismatch == Mismatch::Values || fault.mismatch == Mismatch::Nonfinite;
}

// That may spare a run of each side. A script's runs overlap, so there it would gain nothing.
bool tapes_keep_values(const Baseline& baseline, const Outcome& fault) {
  return has_use_for_values(fault) && !baseline.probed.trace->facts.is_script;
}

RunPlan values_plan(const Baseline& baseline, Role role, const Outcome& fault) {
  const char* whose = role == Role::Reference ? "reference" : "candidate";
  RunPlan plan =
      baseline.plan(role, concat(whose, " values of ", printable(describe(fault.site()))));
  plan.last_step = plan.keep_step = fault.step;
  plan.keep = {fault.site()};
  return plan;
}

}  // namespace

const TracePtr& Explainer::taped(Role role, int step, const Outcome* fault) {
  const auto [entry, is_new] = taped_.try_emplace({role, step});
  if (!is_new) return entry->second;
  RunPlan plan = tape_plan(baseline_, role, step);
  if (fault != nullptr && tapes_keep_values(baseline_, *fault)) {
    plan.keep_step = step;
    plan.keep = {fault->site()};
  }
  return entry->second = runs_.run(std::move(plan));
}

const Tape* Explainer::tape(Role role, int step, const Outcome* fault) {
  const TracePtr& trace = taped(role, step, fault);
  return trace ? &trace->tape : nullptr;
}

void Explainer::expect(const Root& root, bool with_input_grads) const {
  const Outcome& fault = *root.outcome;
  const auto announce = [&](RunPlan plan) {
    plan.probe_input_grads |= with_input_grads;
    runs_.expect(std::move(plan));
  };
  for (const Role role : {Role::Reference, root.side->role}) {
    if (has_use_for_tapes(baseline_, root) && !taped_.contains({role, fault.step}))
      announce(tape_plan(baseline_, role, fault.step));
    if (has_use_for_values(fault)) announce(values_plan(baseline_, role, fault));
  }
}

MaybeDiagnosis Explainer::diagnose(const Root& root) {
  const Outcome& fault = *root.outcome;
  const Trace& candidate = *root.side->trace;
  if (!has_use_for_tapes(baseline_, root)) return {};
  const Tape* eager = tape(Role::Reference, fault.step, &fault);
  const Tape* replayed = tape(root.side->role, fault.step, &fault);
  if (eager == nullptr || replayed == nullptr) return {};
  return walk_back(fault, occurrence(fault, fault.reference, *baseline_.reference),
                   occurrence(fault, fault.candidate, candidate), *eager, *replayed);
}

MaybeDiagnosis Explainer::read_records(const Root& root) const {
  return causes::from_records(*root.outcome, *baseline_.reference, *root.side->trace);
}

bool Explainer::is_certain(const Root& root) {
  const Facts& facts = root.side->trace->facts;
  if (facts.compilation.graphs > 0 || baseline_.pairing.whole_batch) return false;
  if (facts.replay_steps.empty() || *facts.replay_steps.begin() > root.outcome->step) return false;
  MaybeDiagnosis diagnosis = diagnose(root);
  if (!diagnosis) diagnosis = read_records(root);
  return diagnosis && diagnosis->certain;
}

// Runs both sides again up to the fault, and keeps that one tensor's values. Returns whether the
// candidate differs from itself about as much as from the reference, and not just as atomics make
// it.
bool Explainer::add_values(const Root& root, Finding& finding) {
  const Outcome& fault = *root.outcome;
  if (!has_use_for_values(fault)) return false;
  std::vector<TracePtr> reruns;
  const auto again = [&](Role role, const Record* record, const Trace& original,
                         std::optional<bool>& repeats) -> const Record* {
    const int earlier = occurrence(fault, record, original);
    if (has_use_for_tapes(baseline_, root) && tapes_keep_values(baseline_, fault)) {
      // Under a dispatch mode torch may take other kernels, so only equal bits count.
      const TracePtr& trace = taped(role, fault.step, &fault);
      const Record* kept = trace ? find_occurrence(fault, earlier, *trace) : nullptr;
      if (kept != nullptr && have_values(*kept, *kept) &&
          kept->fingerprint.hash == record->fingerprint.hash) {
        repeats = true;
        return kept;
      }
    }
    const TracePtr& rerun = reruns.emplace_back(runs_.run(values_plan(baseline_, role, fault)));
    if (!rerun) return nullptr;
    const Record* found = find_occurrence(fault, earlier, *rerun);
    repeats = found != nullptr && found->fingerprint.hash == record->fingerprint.hash;
    return found;
  };
  const Record* expected =
      again(Role::Reference, fault.reference, *baseline_.reference, finding.reference_repeats);
  const Record* got =
      again(root.side->role, fault.candidate, *root.side->trace, finding.candidate_repeats);
  if (finding.reference_repeats == false) {
    finding.details.push_back({"rerun", "the reference gave other values when it ran again"});
  }
  // These values also hold the rounding of all that came before them.
  const double whole_error =
      distance(fault.reference->fingerprint, fault.candidate->fingerprint).relative();
  const bool shows_it = !fault.is_local || whole_error < 1.5 * fault.error;
  if (shows_it && expected != nullptr && got != nullptr && have_values(*expected, *got) &&
      expected->shape == got->shape && expected->dtype == got->dtype) {
    add_error_map(finding, map_errors(*expected, *got));
  }
  if (got == nullptr || finding.candidate_repeats != false) return false;
  constexpr double kShareOfFault = 0.1;
  const Judgement itself = judge(*fault.candidate, *got, {.mode = Tolerance::Mode::Exact});
  return itself.mismatch != Mismatch::Values ||
         itself.error > std::min(kShareOfFault * fault.error, kShareOfFault) +
                            (fault.is_local ? whole_error / 2 : 0);
}

Finding Explainer::explain(const Root& root) {
  const Outcome& fault = *root.outcome;
  const Facts& facts = root.side->trace->facts;
  expect(root);
  Finding finding = describe_divergence(fault, root.side->comparison, !facts.replays.empty());
  const bool wavers = add_values(root, finding);
  if (fault.local != nullptr && fault.local->excess > 1) add_pattern(*fault.local, finding);
  if (baseline_.has_bare) add_probe_effect(root, baseline_, finding);
  if (!baseline_.noise_failure.empty()) {
    finding.details.push_back(
        {"noise", "rounding may be under-measured: " + baseline_.noise_failure});
  }

  MaybeDiagnosis diagnosis = diagnose(root);
  if (diagnosis && diagnosis->source) {
    finding.evidence["op_diff"] =
        diff_ops(*tape(Role::Reference, fault.step), *tape(root.side->role, fault.step), fault.step,
                 *diagnosis->source);
  }
  if (!(diagnosis && diagnosis->cause) && !fault.before_step) {
    // Freed memory may be anybody's, so it explains any difference that follows.
    const Tape& captures = baseline_.probed.trace->tape;
    if (!captures.freed.empty() && captures.freed[0].step <= fault.step) {
      diagnosis = causes::freed_memory(captures.freed[0], captures);
    } else if (finding.reference_repeats == true && wavers) {
      const std::optional<Source> source = diagnosis ? diagnosis->source : std::nullopt;
      diagnosis = causes::unrepeatable(facts.device.starts_with("cuda"));
      diagnosis->source = source;
    }
  }
  if (!(diagnosis && diagnosis->cause)) {
    MaybeDiagnosis shown = read_records(root);
    // What a graph computes is no data, even if it comes before the first module.
    if (shown &&
        !(shown->cause == Cause::DifferentInputs && diagnosis && diagnosis->ends_in_graph)) {
      if (diagnosis && !shown->source) shown->source = diagnosis->source;
      // No rounding gives an optimizer another setting.
      shown->certain = shown->certain || shown->cause == Cause::WrongUpdate;
      diagnosis = std::move(shown);
    }
  }
  if (diagnosis) apply(*diagnosis, finding);
  return finding;
}

}  // namespace gradaudit
