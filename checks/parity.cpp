// What the candidate does otherwise than its reference.
#include <algorithm>

#include "checks/accumulation/batches.h"
#include "checks/accumulation/draws.h"
#include "checks/accumulation/sums.h"
#include "checks/causes/causes.h"
#include "checks/checks.h"
#include "checks/doubts.h"
#include "checks/explain/compilation.h"
#include "checks/explain/divergence.h"
#include "checks/explain/final_gradients.h"
#include "checks/gradients/mutations.h"
#include "checks/runs/repetition.h"
#include "src/text.h"

namespace gradaudit {
namespace {

When when_of(const Root& root, const Trace& reference) {
  const Outcome& fault = *root.outcome;
  if (fault.before_step) return {fault.step, {Place::Part::Start}};
  const Step* step =
      (fault.reference != nullptr ? reference : *root.side->trace).find_step(fault.step);
  return {fault.step, {.record = &fault.either() - step->records.data()}};
}

// Then it would be dropped as a consequence, so the runs that explain it are spared.
bool follows_a_fault(Audit& audit, const Root& root) {
  const Finding* first = first_fault(audit.config, audit.casebook);
  return first != nullptr && first->place.part != Place::Part::Inputs &&
         first->when() < when_of(root, *audit.baseline().reference);
}

Finding explain(Audit& audit, const Root& first) {
  const Baseline& baseline = audit.baseline();
  Explainer& explainer = audit.explainer();
  const bool is_bare = first.side == &baseline.bare;
  const Root root = is_bare || baseline.pairing.whole_batch
                        ? nearest_the_loss(first, *baseline.reference)
                        : at_input_grad(first);
  Finding finding = explainer.explain(root);
  if (baseline.pairing.whole_batch) {
    explain_by_batches(audit.config, baseline, explainer, root, finding);
  } else {
    explain_by_sums(baseline, explainer, finding);
    if (is_only_a_phase(finding))
      explain_by_mutations(audit.config, audit.runs, baseline, root, finding);
    name_stage(audit.config, audit.runs, baseline, root, finding);
  }
  if (is_bare && !baseline.pairing.whole_batch && is_only_a_phase(finding)) {
    if (finding.cause != Cause::WrongForward) explain_by_loss(baseline, audit.runs, finding);
    if (finding.cause == Cause::WrongForward) explain_by_hooks(baseline, explainer, finding);
  }
  finding.place = when_of(first, *baseline.reference).second;
  return finding;
}

void file(Audit& audit, Finding finding) {
  if (finding.cause == Cause::DifferentInputs) {
    finding.summary =
        concat("the runs were fed different inputs in step ", finding.step.value_or(0));
  }
  audit.file(std::move(finding));
}

// Two scripts with other seeds differ in their start state too, but their inputs matter most.
// Returns whether it filed them.
bool file_other_inputs(Audit& audit, const Root& root) {
  const Baseline& baseline = audit.baseline();
  if (!baseline.probed.trace->facts.is_script || !root.outcome->before_step) return false;
  const Outcome* input = causes::first_other_input(baseline.probed.comparison, *baseline.reference);
  if (input == nullptr || baseline.unrepeated) return false;
  Finding finding = audit.explainer().explain({&baseline.probed, input});
  finding.place = {Place::Part::Inputs};
  file(audit, std::move(finding));
  return true;
}

// A reference that differs from itself as much as noise runs found can exceed their limits too.
// Such a sensitivity is an obstacle already.
bool may_be_chance(const Baseline& baseline, const Finding& finding) {
  return finding.reference_repeats == false && baseline.sensitivity() >= 1;
}

// Files a root as a finding, or as an obstacle where it proves nothing. Returns whether it was a
// finding that the config allows.
bool file_root(Audit& audit, const Root& root, bool stands_alone) {
  const Baseline& baseline = audit.baseline();
  if (baseline.unrepeated) return false;
  std::optional<Obstacle> obstacle;
  if (baseline.pairing.whole_batch) obstacle = incomparable(baseline, root, audit.explainer());
  if (!obstacle) {
    Finding finding = explain(audit, root);
    finding.stands_alone = stands_alone;
    const bool allowed = is_allowed(audit.config, finding);
    if (!allowed && is_only_a_phase(finding) && may_be_chance(baseline, finding)) return false;
    if (!allowed) obstacle = doubt_of(baseline, root, finding);
    if (!obstacle) {
      file(audit, std::move(finding));
      return allowed;
    }
  }
  audit.casebook.obstacles.push_back(std::move(*obstacle));
  return false;
}

// What differs after an allowed finding is taken to follow from it, but for sites that it spared.
std::optional<Root> pass_over(Audit& audit, const Side& side, int step, const Site& site) {
  audit.casebook.gaps.push_back(
      {concat("whatever differs from step ", step,
              " on as a consequence of the allowed finding at ", describe(site))});
  return root_after(side, step);
}

// A local fault is passed on to nothing, so the next at a site without an allowance is news.
std::optional<Root> next_local(Audit& audit, const Root& allowed) {
  const Cause cause = audit.casebook.findings.back().cause.value_or(Cause::WrongForward);
  const std::vector<Outcome>& outcomes = allowed.side->comparison.outcomes;
  for (const Outcome& outcome :
       std::span(outcomes).subspan(allowed.outcome - outcomes.data() + 1)) {
    if (!outcome.is_local || !outcome.faulty()) continue;
    const Root next{allowed.side, &outcome};
    const Site& site = at_input_grad(next).outcome->site();
    const bool is_same_phase = is_forward(site.kind) == is_forward(allowed.outcome->site().kind) &&
                               is_gradient(site.kind) == is_gradient(allowed.outcome->site().kind);
    if (!is_same_phase || !allows(audit.config, cause, site.name)) return next;
  }
  return pass_over(audit, *allowed.side, allowed.outcome->step, allowed.outcome->site());
}

void file_differences(Audit& audit) {
  std::optional<Root> root = first_root(audit.baseline());
  if (!root || follows_a_fault(audit, *root)) return;
  if (auto obstacle = one_sided_warm_up(audit.baseline())) {
    audit.casebook.obstacles.push_back(std::move(*obstacle));
    return;
  }
  root = audit.first_difference();
  if (!root) return;
  // A loop that sums otherwise on purpose differs from the whole batch. From eager it need not.
  std::vector<Finding> accounts = audit.casebook.findings;
  std::erase_if(accounts, [&audit](const Finding& finding) {
    return finding.place.part != Place::Part::WholeBatch || !is_allowed(audit.config, finding);
  });
  auto account = accounts.begin();
  const bool has_other_inputs = file_other_inputs(audit, *root);
  while (root && !follows_a_fault(audit, *root)) {
    const Outcome& fault = *root->outcome;
    if (account != accounts.end() &&
        account->when() < when_of(*root, *audit.baseline().reference)) {
      root = pass_over(audit, *root->side, account->when().first, account->site.value_or(Site{}));
      ++account;
    } else if (file_root(audit, *root, has_other_inputs && fault.before_step)) {
      root = fault.is_local ? next_local(audit, *root)
                            : pass_over(audit, *root->side, fault.step, fault.site());
    } else {
      return;
    }
  }
}

// No rounding gives an optimizer another setting, so noise does not excuse what that has changed.
void file_unlike_setting(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  const Casebook& casebook = audit.casebook;
  const auto is_excuse = [&audit](const Finding& finding) {
    return is_allowed(audit.config, finding);
  };
  if (!casebook.obstacles.empty() || std::ranges::any_of(casebook.findings, is_excuse)) return;
  int asked = -1;
  for (const Outcome& outcome : baseline.probed.comparison.outcomes) {
    const Site& site = outcome.site();
    if (outcome.bitwise || outcome.before_step || outcome.step == asked ||
        site.kind != Kind::State || !baseline.reference->facts.optimized.contains(site.name)) {
      continue;
    }
    const std::optional<Tolerance> tolerance = select(audit.config, site);
    if (!tolerance || tolerance->mode != Tolerance::Mode::Auto) continue;
    asked = outcome.step;
    const MaybeDiagnosis diagnosis = causes::unlike_setting(
        *baseline.reference->find_step(asked), *baseline.probed.trace->find_step(asked));
    if (!diagnosis) continue;
    Finding finding{.step = asked,
                    .site = site,
                    .place = {Place::Part::End},
                    .summary = concat("the optimizers' settings differ in step ", asked),
                    .measure = "as small as rounding so far"};
    apply(*diagnosis, finding);
    audit.file(std::move(finding));
    return;
  }
}

// Freed memory is a fault even while nothing has reused it. Once something differs, that finding
// has the sharper account of it.
void file_freed_memory(Audit& audit) {
  const Tape& captures = audit.baseline().probed.trace->tape;
  const auto accounts_for_it = [&audit](const Finding& finding) {
    return !is_allowed(audit.config, finding) || finding.cause == Cause::StaleInput ||
           finding.cause == Cause::ReboundTensor || finding.cause == Cause::FreedTensor;
  };
  if (captures.freed.empty() || std::ranges::any_of(audit.casebook.findings, accounts_for_it))
    return;
  Finding finding{.step = captures.freed[0].step,
                  .summary = "no tensor differs yet, but the graph uses freed memory"};
  apply(causes::freed_memory(captures.freed[0], captures), finding);
  audit.file(std::move(finding));
}

void file_failure(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  const Facts& facts = baseline.unprobed_facts();
  const std::optional<Failure>& probed = baseline.probed.trace->facts.failure;
  for (const Failure& refusal : facts.refusals) {
    Finding finding = describe_failure(refusal, facts);
    finding.summary =
        concat("the model cannot be captured, for ", counted(facts.refusals.size(), "reason"));
    audit.file(std::move(finding));
  }
  if (facts.failure && facts.failure->is_of_emulation) {
    audit.casebook.obstacles.push_back(
        {facts.failure->message, facts.failure->fix, Obstacle::Sort::Comparison});
  } else if (facts.failure) {
    audit.file(describe_failure(probed.value_or(*facts.failure), facts));
  } else if (probed) {
    audit.casebook.obstacles.push_back(
        {"the candidate runs without probes, but with them, " + probed->message,
         "leave the probes out of that code with a skip rule", Obstacle::Sort::Comparison});
  }
}

}  // namespace

void check_parity(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  const Trace& candidate = *baseline.probed.trace;
  Casebook& casebook = audit.casebook;
  if (auto note = probe_effect_note(baseline)) casebook.notes.push_back(*note);
  if (baseline.lost() > 0) return;
  if (baseline.pairing.whole_batch && audit.config.has(Check::Parity)) {
    casebook.gaps.push_back(
        {"activations and their gradients, since the reference takes each batch whole"});
  }
  if (baseline.other_data) {
    casebook.obstacles.push_back(*baseline.other_data);
  } else {
    file_differences(audit);
  }
  if (baseline.unrepeated) casebook.obstacles.push_back(obstacle_of(*baseline.unrepeated));
  file_unlike_setting(audit);
  file_freed_memory(audit);
  file_failure(audit);
  if (auto note = accumulator_note(candidate)) casebook.notes.push_back(*note);
  if (auto note = causes::frozen_numbers_note(candidate.tape)) {
    casebook.notes_on_a_pass.push_back(*note);
  }
}

}  // namespace gradaudit
