// Eager runs other ops than were captured, and the results differ.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

constexpr const char* kFix =
    "choose with torch.where on a device tensor, or capture one graph for each branch and pick "
    "between them outside";

// The first flag ending in `suffix` that is not what it was when some graph was captured.
std::string changed_flag(const Tape& tape, const Bindings* now, std::string_view suffix,
                         bool whole_name) {
  if (now == nullptr) return "";
  std::string found;
  for (const auto& [name, value] : now->flags) {
    if (whole_name ? name != suffix : !name.ends_with(suffix)) continue;
    const auto differs = [&](const TapedGraph& graph) {
      const auto then = graph.before.flags.find(name);
      return then != graph.before.flags.end() && then->second != value;
    };
    // With one graph for each mode, some graph has always had the other.
    if (!std::ranges::all_of(tape.graphs, differs)) continue;
    found = concat(name, " was ", value ? "False" : "True", " at the capture and is ",
                   value ? "True" : "False", " now");
    if (name == concat("model", suffix)) break;
  }
  return found;
}

// A backward op that only one run has follows from a forward op that only that run has.
const Op& first_unshared(const Spot& writer, const Timeline& other) {
  if (!writer.op().in_backward) return writer.op();
  const int step = writer.moment().step;
  const auto calls = [step](const Timeline& timeline, const Op& op) {
    return std::ranges::count_if(timeline.moments(), [&](const Moment& moment) {
      return moment.in(step) && same_call(*moment.op, op);
    });
  };
  for (const Moment& moment : std::span(writer.timeline->moments()).first(writer.at)) {
    const Op& op = *moment.op;
    if (!moment.in(step) || op.in_backward || op.is_view || op.probe) continue;
    if (writer.timeline->count(op.name, step) > other.count(op.name, step) &&
        calls(*writer.timeline, op) > calls(other, op) &&
        (moment.replay > 0) == writer.in_graph()) {
      return op;
    }
  }
  return writer.op();
}

Diagnosis only_in(const Spot& writer, const Scene& read) {
  const Spot& candidate = read.candidate;
  const bool eager = writer.timeline != candidate.timeline;
  const Op& op = first_unshared(writer, *(eager ? candidate : read.reference).timeline);
  if (eager && op.in_hook) return skipped_hook(op);
  Diagnosis diagnosis{
      .cause = Cause::FrozenBranch,
      .source = op.source,
      .message = eager
                     ? concat("eager now runs ", op.name, " here, and the graph does not")
                     : concat("the graph replays ", op.name, " here, and eager no longer runs it"),
      .fix = kFix,
      .evidence = {{eager ? "only_in_eager" : "only_in_graph", op_json(op)}}};
  if (const std::string mode = changed_mode(candidate); !mode.empty()) {
    diagnosis.message += "; " + mode;
    diagnosis.fix = "capture one graph for each mode, or run the other mode eagerly";
  }
  return diagnosis;
}

// Whether `own` ran ops of this writer's name more often in that step than `other` did.
bool is_surplus(const Spot& writer, const Timeline& other) {
  const int step = writer.moment().step;
  return writer.timeline->count(writer.op().name, step) > other.count(writer.op().name, step);
}

// Whether the other run's tensor is what this writer started from.
bool starts_from(const Spot& writer, const Spot& other) {
  return std::ranges::any_of(writer.op().inputs, [&](const Use& input) {
    const Spot spot = writer.with(input);
    const auto from = spot.writer();
    const auto other_from = other.writer();
    return agree(spot, other) || (from && other_from && agree(*from, *other_from));
  });
}

bool any_replay(const Spot& candidate) {
  return candidate.moment().bindings != nullptr;
}

// The op of a step that reads a named tensor.
const Op* reader_of(const std::string& name, int step, const Timeline& timeline) {
  const auto state = timeline.probe({name, Kind::State}, step, -1);
  if (!state) return nullptr;
  for (const Moment& moment : timeline.moments()) {
    if (!moment.in(step) || moment.op->probe) continue;
    const auto& inputs = moment.op->inputs;
    if (std::ranges::find(inputs, state->use->storage, &Use::storage) != inputs.end())
      return moment.op;
  }
  return nullptr;
}

const Bindings* bindings_at(const Timeline& timeline, int step) {
  const Bindings* bindings = nullptr;
  for (const Moment& moment : timeline.moments()) {
    if (moment.in(step) && moment.replay > 0) bindings = moment.bindings;
  }
  return bindings;
}

}  // namespace

std::string changed_mode(const Spot& candidate) {
  return changed_flag(candidate.timeline->tape(), candidate.moment().bindings, ".training", false);
}

MaybeDiagnosis extra_op(const Scene& read) {
  if (!any_replay(read.candidate)) return {};
  if (const auto eager = read.reference.writer(); eager && !copied_from(*eager) &&
                                                  starts_from(*eager, read.candidate) &&
                                                  is_surplus(*eager, *read.candidate.timeline)) {
    return only_in(*eager, read);
  }
  if (const auto replayed = read.candidate.writer();
      replayed && replayed->in_graph() && starts_from(*replayed, read.reference) &&
      is_surplus(*replayed, *read.reference.timeline)) {
    return only_in(*replayed, read);
  }
  return {};
}

MaybeDiagnosis other_ops(const Scene& read) {
  const auto eager = read.reference.writer();
  const auto replayed = read.candidate.writer();
  const bool from_graph = replayed && replayed->in_graph();
  if (!any_replay(read.candidate)) return {};
  if (eager && is_surplus(*eager, *read.candidate.timeline) &&
      (from_graph || read.candidate.in_graph() || !replayed)) {
    Diagnosis diagnosis = only_in(*eager, read);
    if (from_graph)
      add_line(diagnosis, "the graph has " + replayed->op().name, replayed->op().source);
    return diagnosis;
  }
  if (from_graph && is_surplus(*replayed, *read.reference.timeline)) {
    return only_in(*replayed, read);
  }
  return {};
}

MaybeDiagnosis other_tensor(const Scene& read) {
  if (!read.candidate.in_graph()) return {};
  const auto state_name = [](const Spot& spot) -> std::string {
    for (const Moment& moment : spot.timeline->moments()) {
      const Op& op = *moment.op;
      if (op.probe && op.probe->kind == Kind::State && !op.inputs.empty() &&
          overlap(op.inputs[0], *spot.use)) {
        return op.probe->name;
      }
    }
    return "";
  };
  const std::string eager = state_name(read.reference);
  const std::string replayed = state_name(read.candidate);
  if (eager.empty() || replayed.empty() || eager == replayed) return {};
  const Op& op = read.candidate.op();
  return Diagnosis{.cause = Cause::FrozenBranch,
                   .source = read.reference.op().source,
                   .message = concat("eager's ", op.name, " now reads ", eager,
                                     ", and the graph's reads ", replayed),
                   .fix = kFix,
                   .evidence = {{"op", op.name}, {"eager", eager}, {"replayed", replayed}}};
}

MaybeDiagnosis changed_requires_grad(const Outcome& fault, const Timeline& candidate) {
  const std::string& name = fault.site().name;
  const std::string change = changed_flag(candidate.tape(), bindings_at(candidate, fault.step),
                                          name + ".requires_grad", true);
  if (change.empty()) return {};
  const Op* reader = reader_of(name, fault.step, candidate);
  return Diagnosis{.cause = Cause::FrozenBranch,
                   .certain = true,
                   .source = reader != nullptr ? reader->source : std::nullopt,
                   .message = change + ", but the graph keeps the backward that it captured",
                   .fix = "capture again after freezing or unfreezing parameters",
                   .evidence = {{"flag", change}}};
}

MaybeDiagnosis unused_parameter(const Outcome& fault, const Timeline& reference,
                                const Timeline& candidate) {
  const std::string& name = fault.site().name;
  const Op* eager = reader_of(name, fault.step, reference);
  const Op* replayed = reader_of(name, fault.step, candidate);
  if ((eager == nullptr) == (replayed == nullptr)) return {};
  if (bindings_at(candidate, fault.step) == nullptr) return {};
  return Diagnosis{.cause = Cause::FrozenBranch,
                   .source = (eager != nullptr ? eager : replayed)->source,
                   .message = eager != nullptr
                                  ? concat("eager now uses ", name, ", and the graph does not")
                                  : concat("the graph uses ", name, ", and eager no longer does"),
                   .fix = kFix};
}

}  // namespace gradaudit::causes
