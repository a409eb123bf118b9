#include "checks/accumulation/lines.h"

#include <algorithm>
#include <map>
#include <span>

namespace gradaudit {
namespace {

constexpr std::string_view kUnscale = "aten._amp_foreach_non_finite_check_and_unscale_";

std::optional<Timeline> timeline_of(int step, Explainer& explainer) {
  const Tape* tape = explainer.tape(Role::Candidate, step);
  return tape != nullptr ? std::optional(Timeline(*tape)) : std::nullopt;
}

bool writes(const Op& op, StorageId storage) {
  return !op.is_view && !op.in_backward &&
         std::ranges::count(op.outputs, storage, &Use::storage) > 0;
}

// The rest of its step.
std::span<const Moment> after(const Spot& spot) {
  const auto rest = std::span(spot.timeline->moments()).subspan(spot.at + 1);
  const auto ends = [step = spot.moment().step](const Moment& moment) { return !moment.in(step); };
  return {rest.begin(), std::ranges::find_if(rest, ends)};
}

// The first op that clips a gradient after its last micro-batch, and whether a GradScaler unscales
// it only later.
struct Clipping {
  const Op* op = nullptr;
  bool is_scaled = false;
};

Clipping find_clipping(Explainer& explainer, const Finding& finding) {
  const int step = finding.step.value_or(0);
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  if (!timeline || !finding.site) return {};
  const auto sum = timeline->probe({finding.site->name, Kind::AccumulatedGrad}, step, -1);
  if (!sum) return {};
  Clipping found;
  for (const Moment& moment : after(*sum)) {
    const Op& op = *moment.op;
    if (!writes(op, sum->use->storage)) continue;
    // A division by a count is right at any scale. Clipping has a bound, or a factor in a tensor.
    const bool clips =
        op.name.find("clamp") != std::string::npos ||
        (op.name.find("mul_") != std::string::npos && op.inputs.size() > op.outputs.size());
    if (clips && found.op == nullptr) found.op = &op;
    found.is_scaled = found.is_scaled || (op.name == kUnscale && found.op != nullptr);
  }
  return found;
}

// The names of the state that a step leaves, but for parameters that an optimizer owns.
std::map<StorageId, Site> other_state(const Timeline& timeline, int step, const Facts& facts) {
  std::map<StorageId, Site> state;
  for (const Moment& moment : timeline.moments()) {
    const Op& op = *moment.op;
    if (moment.in(step) && op.probe && op.probe->kind == Kind::State && !op.inputs.empty() &&
        !facts.optimized.contains(op.probe->name)) {
      state.emplace(op.inputs[0].storage, *op.probe);
    }
  }
  return state;
}

}  // namespace

std::optional<Source> line_of_backward(const Finding& finding, Explainer& explainer) {
  const int step = finding.step.value_or(0);
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  if (!timeline) return std::nullopt;
  const std::string name = finding.site.value_or(Site{}).name;
  // The last op before a backward makes the ones that it starts from.
  std::optional<Source> line;
  std::optional<Source> found;
  for (const Moment& moment : timeline->moments()) {
    const Op& op = *moment.op;
    if (!moment.in(step)) continue;
    if (op.probe == Site{name, Kind::FinalGrad}) break;
    if (op.probe == Site{name, Kind::ParamGrad} || (op.in_backward && !found)) found = line;
    if (!op.in_backward && !op.probe && op.source) line = op.source;
  }
  return found;
}

std::optional<Source> line_of_break(const BrokenSum& broken, Explainer& explainer) {
  const int step = broken.finding.step.value_or(0);
  const Site site{broken.finding.site.value_or(Site{}).name, Kind::AccumulatedGrad};
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  const auto before = timeline ? timeline->probe(site, step, broken.micro_batch - 1) : std::nullopt;
  if (broken.micro_batch == 0 || !timeline || !before) return std::nullopt;
  const StorageId storage = before->use->storage;
  for (const Moment& moment : after(*before)) {
    const Op& op = *moment.op;
    if (writes(op, storage) &&
        (broken.finding.cause != Cause::MicroBatchLost || op.name.ends_with("zero_")))
      return op.source;
    if (op.probe != site) continue;
    if (op.inputs.empty() || op.inputs[0].storage == storage) return std::nullopt;
    break;
  }
  const auto released = timeline->tape().released.find(storage);
  return released == timeline->tape().released.end() ? std::nullopt
                                                     : std::optional(released->second);
}

std::optional<Source> line_of_module(const std::string& name, int step, Explainer& explainer) {
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  const auto output = timeline ? timeline->probe({name, Kind::Value}, step, 0) : std::nullopt;
  const auto writer = output ? output->writer() : std::nullopt;
  return writer ? writer->op().source : std::nullopt;
}

std::optional<Source> line_of_state(const Site& site, int step, Explainer& explainer) {
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  const auto state = timeline ? timeline->probe(site, step, -1) : std::nullopt;
  const auto writer = state ? state->writer() : std::nullopt;
  return writer && writer->moment().in(step) ? writer->op().source : std::nullopt;
}

std::optional<Source> line_between_calls(const std::string& name, int step, Explainer& explainer) {
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  const auto entry = timeline ? timeline->probe({name, Kind::Input}, step, 0) : std::nullopt;
  if (!entry) return std::nullopt;
  std::set<StorageId> state;
  for (const Moment& moment : after(*entry)) {
    const Op& op = *moment.op;
    if (op.probe && op.probe->kind == Kind::State && !op.inputs.empty())
      state.insert(op.inputs[0].storage);
  }
  std::set<StorageId> read;  // The state that its first call reads.
  std::optional<Source> line;
  bool has_returned = false;
  for (const Moment& moment : after(*entry)) {
    const Op& op = *moment.op;
    if (has_returned && op.probe == entry->op().probe) return line;
    has_returned = has_returned || op.probe == Site{name, Kind::Value};
    for (const Use& use : has_returned ? op.outputs : op.inputs) {
      if (!has_returned && state.contains(use.storage)) read.insert(use.storage);
      if (has_returned && !line && !op.is_view && read.contains(use.storage)) line = op.source;
    }
  }
  return std::nullopt;
}

std::optional<MovingState> moving_state(int step, const Facts& facts, Explainer& explainer) {
  const std::optional<Timeline> timeline = timeline_of(step, explainer);
  if (!timeline) return std::nullopt;
  const std::map<StorageId, Site> state = other_state(*timeline, step, facts);
  std::map<StorageId, MovingState> reached;  // What has been computed from such a write.
  bool has_begun = false;
  for (const Moment& moment : timeline->moments()) {
    const Op& op = *moment.op;
    if (!moment.in(step) || op.is_view) continue;
    if (op.probe && op.probe->kind == Kind::FinalGrad) break;
    has_begun = has_begun || op.in_backward;
    if (!has_begun || op.probe) continue;
    const auto input = std::ranges::find_if(
        op.inputs, [&reached](const Use& use) { return reached.contains(use.storage); });
    if (input != op.inputs.end() && op.in_backward) return reached.at(input->storage);
    for (const Use& output : op.outputs) {
      if (const auto own = state.find(output.storage); own != state.end()) {
        reached.emplace(output.storage, MovingState{own->second, op.source});
      } else if (input != op.inputs.end()) {
        reached.emplace(output.storage, reached.at(input->storage));
      }
    }
  }
  return std::nullopt;
}

std::optional<Source> line_of_clipping(Explainer& explainer, const Finding& finding) {
  const Op* clip = find_clipping(explainer, finding).op;
  return clip != nullptr ? clip->source : std::nullopt;
}

bool explain_by_scaler(Explainer& explainer, Finding& finding) {
  const Clipping clipping = find_clipping(explainer, finding);
  if (!clipping.is_scaled) return false;
  finding.source = clipping.op->source;
  finding.message += "; it is clipped while it still carries the GradScaler's scale";
  finding.fix = "call scaler.unscale_(optimizer) before clipping";
  return true;
}

}  // namespace gradaudit
