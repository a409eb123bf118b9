#include "checks/accumulation.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "checks/accumulation/reduction.h"
#include "checks/accumulation/weights.h"
#include "src/text.h"

namespace gradaudit {
namespace {

double coarsest_eps(const Step& step) {
  double eps = 0;
  for (const Record& record : step.records) {
    if (info(record.dtype).size >= 2) eps = std::max(eps, info(record.dtype).eps);
  }
  return eps;
}

// The line that wrote or dropped `.grad` just before a micro-batch.
std::optional<Source> touching_line(const BrokenSum& broken, const Site& site, int step,
                                    const Tape& tape) {
  const Timeline timeline(tape);
  const auto before = timeline.probe(site, step, broken.micro_batch - 1);
  const auto after = timeline.probe(site, step, broken.micro_batch);
  if (broken.micro_batch == 0 || !before || !after) return std::nullopt;
  const StorageId storage = before->use->storage;
  for (std::size_t at = before->at; at < after->at; ++at) {
    const Op& op = *timeline.moments()[at].op;
    if (!op.is_view && !op.in_backward &&
        std::ranges::count(op.outputs, storage, &Use::storage) > 0) {
      return op.source;
    }
  }
  const auto released = tape.released.find(storage);
  if (storage == after->use->storage || released == tape.released.end()) return std::nullopt;
  return released->second;
}

std::optional<Finding> broken_sum(const Trace& trace, const Step& step, Explainer& explainer) {
  std::optional<BrokenSum> broken = check_sums(find_windows(trace, step), step.index);
  if (!broken) return std::nullopt;
  const Site site = broken->finding.site.value_or(Site{});
  broken->finding.source =
      touching_line(*broken, site, step.index, explainer.tape(Role::Candidate, step.index));
  return std::move(broken->finding);
}

// What all of a step's records of one site add up to, however the batch is split.
struct Pooled {
  double squares = 0;
  double largest = 0;
  std::int64_t elements = 0;
  int records = 0;
};

std::map<Site, Pooled> pool(const Step& step) {
  std::map<Site, Pooled> sites;
  for (const Record& record : step.records) {
    if (!is_forward(record.site.kind) || record.shape.empty()) continue;
    Pooled& pooled = sites[record.site];
    pooled.squares += record.fingerprint.norm * record.fingerprint.norm;
    pooled.largest = std::max(pooled.largest, record.fingerprint.largest);
    pooled.elements += element_count(record.shape);
    ++pooled.records;
  }
  return sites;
}

bool is_other_data(const Pooled& whole, const Pooled& parts, DType dtype) {
  const double slack = std::max(1e-5, 8 * info(dtype).eps);
  return whole.elements == parts.elements &&
         std::fabs(whole.squares - parts.squares) > slack * whole.squares;
}

// The first module that is given the same values in both runs, split or not, and returns others.
std::optional<std::string> mixing_module(const Step& whole, const Step& split, const Facts& facts) {
  const std::map<Site, Pooled> wholes = pool(whole);
  const std::map<Site, Pooled> parts = pool(split);
  const double slack = std::max(1e-3, 8 * coarsest_eps(whole));
  const auto gap = [&](const Site& site) -> double {
    const auto one = wholes.find(site);
    const auto other = parts.find(site);
    if (one == wholes.end() || other == parts.end() ||
        one->second.elements != other->second.elements ||
        one->second.records >= other->second.records) {
      return NAN;
    }
    return std::max(std::fabs(other->second.squares / one->second.squares - 1),
                    std::fabs(other->second.largest / one->second.largest - 1));
  };
  for (const Record& record : whole.records) {
    std::string name(base_name(record.site));
    if (record.site.kind != Kind::Value) continue;
    if (facts.batch_norms.contains(name) ||
        (gap({name, Kind::Input}) < slack / 8 && gap(record.site) > slack)) {
      return name;
    }
  }
  return facts.batch_norms.empty() ? std::nullopt : std::optional(*facts.batch_norms.begin());
}

}  // namespace

std::optional<Finding> find_accumulation_fault(const Parity& parity, int last_step,
                                               Explainer& explainer) {
  const Trace& candidate = *parity.probed.trace;
  for (const Step& step : candidate.steps) {
    if (step.index > last_step) break;
    if (auto finding = broken_sum(candidate, step, explainer)) return finding;
    const Step* whole = parity.reference->find_step(step.index);
    if (!candidate.facts.has_other_reference || whole == nullptr) continue;
    const PooledWindows parts(candidate, step);
    const PooledWindows wholes(*parity.reference, *whole);
    auto finding = check_weights(parts.windows(), wholes.windows(), step.index, coarsest_eps(step));
    if (!finding) continue;
    if (parts.ranks() > 1) {
      finding->details.push_back({"ranks", concat("these are the micro-batches of ", parts.ranks(),
                                                  " ranks, rank by rank")});
    }
    return finding;
  }
  return std::nullopt;
}

void explain_by_sums(const Parity& parity, Explainer& explainer, Finding& finding) {
  if (!finding.step || !finding.site || !is_parameter_gradient(finding.site->kind)) return;
  const Step* expected = parity.reference->find_step(*finding.step);
  const Step* got = parity.probed.trace->find_step(*finding.step);
  if (expected == nullptr || got == nullptr || finding.site->kind == Kind::ParamGrad) return;
  if (check_sums(find_windows(*parity.reference, *expected), expected->index)) return;
  const std::optional<Finding> sums = broken_sum(*parity.probed.trace, *got, explainer);
  if (!sums) return;
  finding.evidence.update(sums->evidence);
  finding.details.insert(finding.details.begin(), sums->details.begin(), sums->details.end());
  if (finding.cause == Cause::ReboundTensor) return;
  finding.cause = sums->cause;
  finding.message = sums->message;
  finding.fix = sums->fix;
  finding.source = sums->source;
}

std::optional<Obstacle> dropout_obstacle(Runs& runs, const Trace& reference, const Root& root) {
  if (root.outcome->before_step) return std::nullopt;
  bool has_dropout = !reference.facts.dropouts.empty();
  if (runs.can_run()) {  // A run also finds calls of the function, and no layer that is never used.
    runs.set_variant({.without_dropout = true});
    const TracePtr plain =
        runs.run({.purpose = "reference, to look for dropout", .last_step = root.outcome->step});
    runs.set_variant({});
    has_dropout = !plain->facts.dropouts.empty();
  }
  if (!has_dropout) return std::nullopt;
  return Obstacle{
      "dropout draws other masks for micro-batches than for the whole batch, so their gradients "
      "cannot be compared",
      "set every dropout rate to 0 for this audit, or leave out the reference to check the sums "
      "alone"};
}

void explain_by_batches(const Parity& parity, Finding& finding) {
  if (!finding.step || finding.cause == Cause::StartState) return;
  const Step* whole = parity.reference->find_step(*finding.step);
  const Step* split = parity.probed.trace->find_step(*finding.step);
  if (whole == nullptr || split == nullptr) return;
  const std::map<Site, Pooled> parts = pool(*split);
  const auto first = std::ranges::find_if(whole->records, [&parts](const Record& record) {
    return !record.shape.empty() && parts.contains(record.site);
  });
  const auto rows = [&first](const Step& step) {
    std::int64_t total = 0;
    for (const Record& record : step.records)
      total += record.site == first->site && !record.shape.empty() ? record.shape[0] : 0;
    return total;
  };
  const auto ranks = std::ssize(parity.probed.trace->ranks);
  // A reference may take the batches of all ranks whole.
  if (first != whole->records.end() && rows(*split) < rows(*whole) &&
      rows(*split) * ranks != rows(*whole)) {
    finding.cause = Cause::MicroBatchLost;
    finding.message = concat("the micro-batches bring ", rows(*split), " rows to ",
                             first->site.name, ", and the whole batch ", rows(*whole));
    finding.fix = "run every micro-batch of the batch, a short last one too";
  } else if (first != whole->records.end() && first->site.kind == Kind::Input &&
             is_other_data(pool(*whole).at(first->site), parts.at(first->site), first->dtype)) {
    finding.cause = Cause::WrongForward;
    finding.message = "the two runs were fed different inputs: the micro-batches that reach " +
                      first->site.name + " do not make up the whole batch";
    finding.fix = "give both the same samples for each update";
    finding.evidence["different_inputs"] = true;
  } else if (const auto module = mixing_module(*whole, *split, parity.probed.trace->facts)) {
    finding.cause = Cause::BatchStatistics;
    finding.site = Site{*module, Kind::Value};
    finding.measure.clear();
    finding.details.clear();
    finding.evidence = Json::object();
    finding.message = concat(
        *module, " mixes the samples of a batch, so micro-batches do not add up to the whole");
    finding.fix = "use GroupNorm or LayerNorm, put the layer in eval mode, or allow this cause";
  }
}

std::optional<Obstacle> no_accumulation_obstacle(const Trace& candidate) {
  if (candidate.facts.hides_micro_batches && candidate.facts.has_other_reference) return {};
  for (const Step& step : candidate.steps) {
    const auto accumulates = [](const Window& window) { return window.batches.size() > 1; };
    if (std::ranges::any_of(find_windows(candidate, step), accumulates)) return std::nullopt;
  }
  return Obstacle{"no step was seen to add two finite micro-batches into one update",
                  "put all micro-batches of an update in one run.step(), and keep the kinds "
                  "param_grad, accumulated_grad and final_grad probed"};
}

std::optional<Finding> accumulator_note(const Trace& candidate) {
  std::optional<Finding> note;
  if (!candidate.ranks.empty()) return note;  // A reduction would pass for the accumulator's loss.
  double worst = 0;
  for (const Step& step : candidate.steps) {
    for (const Window& window : find_windows(candidate, step)) {
      const Record& sum = *window.batches.back().sum;
      if (info(sum.dtype).size > 2 || window.first_break() >= 0 || rounding_loss(window) <= worst)
        continue;
      worst = rounding_loss(window);
      note = Finding{.step = step.index,
                     .site = sum.site,
                     .message = concat("summing ", window.batches.size(), " micro-batches in ",
                                       info(sum.dtype).name, " lost up to ", scientific(worst),
                                       " of a gradient"),
                     .fix = "accumulate in float32",
                     .evidence = {{"lost", number(worst)}}};
    }
  }
  return note;
}

}  // namespace gradaudit
