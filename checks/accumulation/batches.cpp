#include "checks/accumulation/batches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "checks/accumulation/lines.h"
#include "checks/compare/pooling.h"
#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// How far a site's tensors in the micro-batches are from the whole batch's.
class Pools {
 public:
  Pools(const Step& whole, const Step& split)
      : slack(std::max(1e-3, 8 * coarsest_eps(whole))), wholes_(pool(whole)), parts_(pool(split)) {}

  // NaN unless the same elements came in parts.
  [[nodiscard]] double gap(const Site& site) const {
    const auto one = wholes_.find(site);
    const auto other = parts_.find(site);
    if (one == wholes_.end() || other == parts_.end() || !is_in_parts(one->second, other->second)) {
      return NAN;
    }
    return std::max(std::fabs(other->second.squares / one->second.squares - 1),
                    std::fabs(other->second.largest / one->second.largest - 1));
  }

  const double slack;  // What rounding explains.

 private:
  std::map<Site, Pooled> wholes_;
  std::map<Site, Pooled> parts_;
};

// How often a module gave an output that requires a gradient, and how often that got one.
struct Passes {
  std::int64_t forward = 0;
  std::int64_t backward = 0;
};

Passes passes_of(const std::string& name, const Step& step) {
  Passes passes;
  for (const Record& record : step.records) {
    if (record.site.name != name) continue;
    passes.forward += record.site.kind == Kind::Value && record.requires_grad ? 1 : 0;
    passes.backward += record.site.kind == Kind::Grad ? 1 : 0;
  }
  return passes;
}

// Of the output nearest the loss. Checkpointing repeats forwards in both runs, hence the ratio.
std::optional<std::string> lost_backwards(const Step& whole, const Step& split) {
  const auto nearest = std::ranges::find_if(
      whole.records, [](const Record& record) { return record.site.kind == Kind::Grad; });
  if (nearest == whole.records.end()) return std::nullopt;
  const std::string& name = nearest->site.name;
  const Passes expected = passes_of(name, whole);
  const Passes got = passes_of(name, split);
  if (expected.forward == 0) return std::nullopt;
  const std::int64_t due = got.forward * expected.backward / expected.forward;
  if (got.backward == 0 || got.backward >= due) return std::nullopt;
  return concat("a backward reached only ", got.backward, " of ", due, " outputs of ", name);
}

// Whether the site is one of the module's own tensors, such as its running mean.
bool belongs_to(const Site& site, const std::string& module) {
  const std::size_t dot = site.name.rfind('.');
  return module == (dot == std::string::npos ? "model" : site.name.substr(0, dot));
}

void name_moving_state(const std::string& what, Finding& finding) {
  finding.cause = Cause::WrongForward;
  finding.message = what + " changes between micro-batches, so each meets another layer";
  finding.fix = "change it once for each update, after the last micro-batch";
}

void explain_by_module(const std::string& module, const Baseline& baseline, Explainer& explainer,
                       Finding& finding) {
  const int step = finding.step.value_or(0);
  finding = {.step = step, .site = Site{module, Kind::Value}, .summary = finding.summary};
  if (!baseline.reference->facts.batch_norms.contains(module)) {
    finding.source = line_between_calls(module, step, explainer);
    // A hook may write it at the start of each call.
    const auto state = moving_state(step, baseline.probed.trace->facts, explainer);
    if (!finding.source && state && belongs_to(state->site, module)) finding.source = state->source;
  }
  if (finding.source) {
    name_moving_state("the state of " + module, finding);
    return;
  }
  finding.cause = Cause::BatchStatistics;
  finding.source = line_of_module(module, step, explainer);
  finding.message =
      concat(module, " mixes the samples of a batch, so micro-batches do not add up to the whole");
  finding.fix = "use GroupNorm or LayerNorm, put the layer in eval mode, or allow this cause";
}

// The root is the gradient nearest the loss among those that differ.
void explain_by_share(const Root& root, Finding& finding) {
  std::size_t all = 0;
  std::size_t faulty = 0;
  for (const Outcome& outcome : root.side->comparison.outcomes) {
    if (outcome.step != root.outcome->step || outcome.site().kind != root.outcome->site().kind)
      continue;
    ++all;
    faulty += outcome.faulty() ? 1 : 0;
  }
  finding.message =
      concat(faulty, " of ", counted(all, "gradient"),
             " differ from the whole batch's, and of those this one is nearest the loss");
  finding.fix =
      "look for a term of the loss that reaches it, and is divided otherwise than the rest or is "
      "no mean over samples";
}

MaybeDiagnosis extra_updates(const Step& whole, const Step& split) {
  if (!split.update) return {};
  std::map<Site, std::pair<int, int>> counts;
  for (const Record& record : whole.records) {
    if (record.site.kind == Kind::FinalGrad) ++counts[record.site].first;
  }
  for (const Record& record : split.records) {
    if (const auto found = counts.find(record.site); found != counts.end()) ++found->second.second;
  }
  for (const auto& [site, count] : counts) {
    if (count.second <= count.first) continue;
    return Diagnosis{
        .cause = Cause::WrongUpdate,
        .source = split.update->source,
        .message = concat(site.name, " gets ", count.second, " updates in this step, and ",
                          count.first, " from the whole batch"),
        .fix = "call the optimizer only after the last micro-batch"};
  }
  return {};
}

}  // namespace

bool gradients_agree(const Root& root) {
  bool any = false;
  for (const Outcome& outcome : root.side->comparison.outcomes) {
    if (outcome.step != root.outcome->step || !is_gradient(outcome.site().kind)) continue;
    if (outcome.faulty()) return false;
    any = true;
  }
  return any;
}

bool outputs_agree(const Step& whole, const Step& split) {
  const Pools pools(whole, split);
  bool any = false;
  for (const Record& record : whole.records) {
    if (record.site.kind != Kind::Value) continue;
    if (pools.gap(record.site) > pools.slack) return false;
    any = any || pools.gap(record.site) <= pools.slack;
  }
  return any;
}

std::optional<std::string> mixing_module(const Config& config, const Step& whole, const Step& split,
                                         const std::set<std::string>& batch_norms) {
  const Pools pools(whole, split);
  for (const Record& record : whole.records) {
    std::string name(base_name(record.site));
    if (record.site.kind != Kind::Value) continue;
    if (batch_norms.contains(name) || (pools.gap({name, Kind::Input}) < pools.slack / 8 &&
                                       pools.gap(record.site) > pools.slack)) {
      return name;
    }
  }
  // One that has no records ran in this step only if the rules left it out.
  const auto unprobed = std::ranges::find_if(batch_norms, [&config](const std::string& name) {
    return !select(config, {name, Kind::Value});
  });
  return unprobed == batch_norms.end() ? std::nullopt : std::optional(*unprobed);
}

MaybeDiagnosis lost_samples(const Baseline& baseline, int step) {
  const Step* whole = baseline.reference->find_step(step);
  const Step* split = baseline.probed.trace->find_step(step);
  if (whole == nullptr || split == nullptr) return {};
  const std::map<Site, Pooled> parts = pool(*split);
  if (const Record* first = first_shared(*whole, parts)) {
    const std::int64_t due = pool(*whole).at(first->site).rows;
    const std::int64_t rows = parts.at(first->site).rows;
    // A reference may take the batches of all ranks whole.
    if (rows < due && rows * std::ssize(baseline.probed.trace->ranks) != due) {
      return Diagnosis{.cause = Cause::MicroBatchLost,
                       .message = concat("the micro-batches bring ", rows, " rows to ",
                                         first->site.name, ", and the whole batch ", due),
                       .fix = "run every micro-batch of the batch, a short last one too"};
    }
  }
  std::optional<std::string> lost = lost_backwards(*whole, *split);
  if (!lost) return {};
  return Diagnosis{
      .cause = Cause::MicroBatchLost,
      .message = std::move(*lost),
      .fix = "call backward for every micro-batch, or on a sum of losses with none detached"};
}

void explain_by_batches(const Config& config, const Baseline& baseline, Explainer& explainer,
                        const Root& root, Finding& finding) {
  const Outcome& fault = *root.outcome;
  const Step* whole = baseline.reference->find_step(fault.step);
  const Step* split = baseline.probed.trace->find_step(fault.step);
  if (fault.before_step || whole == nullptr || split == nullptr) return;
  // The reference is eager, so it sees every call.
  const auto module = mixing_module(config, *whole, *split, baseline.reference->facts.batch_norms);
  MaybeDiagnosis miscount = lost_samples(baseline, fault.step);
  if (!miscount) miscount = extra_updates(*whole, *split);
  if (miscount) {
    apply(*miscount, finding);
  } else if (module && (!gradients_agree(root) || belongs_to(fault.site(), *module))) {
    explain_by_module(*module, baseline, explainer, finding);
  } else if (fault.mismatch == Mismatch::Values && is_gradient(fault.site().kind)) {
    if (auto state = moving_state(fault.step, baseline.probed.trace->facts, explainer)) {
      finding = {.step = fault.step,
                 .site = state->site,
                 .source = state->source,
                 .summary = finding.summary};
      name_moving_state(state->site.name, finding);
    } else {
      explain_by_share(root, finding);
      explain_by_scaler(explainer, finding);
    }
  } else if (fault.site().kind == Kind::State && !finding.source) {
    finding.source = line_of_state(fault.site(), fault.step, explainer);
  }
  if (!finding.source && finding.cause != Cause::WrongUpdate)
    finding.source = line_of_backward(finding, explainer);
  if (!finding.source && split->update) finding.source = split->update->source;
}

}  // namespace gradaudit
