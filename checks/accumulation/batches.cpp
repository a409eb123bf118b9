#include "checks/accumulation/batches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "checks/compare/pooling.h"
#include "src/text.h"

namespace gradaudit {
namespace {

bool is_other_data(const Pooled& whole, const Pooled& parts, DType dtype) {
  const double slack = std::max(1e-5, 8 * info(dtype).eps);
  return whole.elements == parts.elements &&
         std::fabs(whole.squares - parts.squares) > slack * whole.squares;
}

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

// The first record of the whole batch whose site the micro-batches reach too; null if there is
// none.
const Record* first_shared(const Step& whole, const std::map<Site, Pooled>& parts) {
  const auto first = std::ranges::find_if(whole.records, [&parts](const Record& record) {
    return !record.shape.empty() && parts.contains(record.site);
  });
  return first == whole.records.end() ? nullptr : &*first;
}

MaybeDiagnosis other_samples(const Step& whole, const Step& split) {
  const std::map<Site, Pooled> parts = pool(split);
  const Record* first = first_shared(whole, parts);
  if (first == nullptr || first->site.kind != Kind::Input) return {};
  if (!is_other_data(pool(whole).at(first->site), parts.at(first->site), first->dtype)) return {};
  return Diagnosis{
      .cause = Cause::WrongForward,
      .message = "the two runs were fed different inputs: the micro-batches that reach " +
                 first->site.name + " do not make up the whole batch",
      .fix = "give both the same samples for each update",
      .different_inputs = true};
}

// Whether the site is one of the module's own tensors, such as its running mean.
bool belongs_to(const Site& site, const std::string& module) {
  const std::size_t dot = site.name.rfind('.');
  return module == (dot == std::string::npos ? "model" : site.name.substr(0, dot));
}

}  // namespace

double coarsest_eps(const Step& step) {
  double eps = 0;
  for (const Record& record : step.records) {
    if (info(record.dtype).size >= 2) eps = std::max(eps, info(record.dtype).eps);
  }
  return eps;
}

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

void explain_by_batches(const Config& config, const Baseline& baseline, const Root& root,
                        Finding& finding) {
  const Outcome& fault = *root.outcome;
  const Step* whole = baseline.reference->find_step(fault.step);
  const Step* split = baseline.probed.trace->find_step(fault.step);
  if (fault.before_step || whole == nullptr || split == nullptr) return;
  MaybeDiagnosis diagnosis = lost_samples(baseline, fault.step);
  if (!diagnosis) diagnosis = other_samples(*whole, *split);
  if (diagnosis) {
    apply(*diagnosis, finding);
    return;
  }
  // The reference is eager, so it sees every call.
  const auto module = mixing_module(config, *whole, *split, baseline.reference->facts.batch_norms);
  if (!module || (gradients_agree(root) && !belongs_to(fault.site(), *module))) return;
  finding = {
      .cause = Cause::BatchStatistics,
      .step = finding.step,
      .site = Site{*module, Kind::Value},
      .summary = finding.summary,
      .message = concat(
          *module, " mixes the samples of a batch, so micro-batches do not add up to the whole"),
      .fix = "use GroupNorm or LayerNorm, put the layer in eval mode, or allow this cause"};
}

}  // namespace gradaudit
