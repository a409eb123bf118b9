// A capture runs nothing, and the loop goes on as if it had.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

constexpr const char* kReplayOnce = "replay the graph once right after its capture";

// Whether the graph had run before that moment, which may be before the timeline starts.
bool has_run(const Timeline& timeline, int graph, std::size_t at) {
  const std::vector<Moment>& moments = timeline.moments();
  const auto first = std::ranges::find_if(moments, [graph](const Moment& moment) {
    return moment.replay > 0 && moment.op->graph == graph;
  });
  if (first != moments.end())
    return first->replay > 1 || first < moments.begin() + static_cast<std::ptrdiff_t>(at);
  return std::ranges::none_of(timeline.tape().events, [graph](const Event& event) {
    return event.type == Event::Type::Capture && event.index == graph;
  });
}

// The captured op that allocated the storage; null if there is none.
const Op* maker_of(StorageId storage, const Tape& tape) {
  const auto found = std::ranges::find_if(tape.ops, [storage](const Op& op) {
    return op.graph != kNoGraph && !op.escaped && !op.is_view &&
           std::ranges::any_of(op.outputs, [storage](const Use& use) {
             return use.storage == storage && use.argument.empty();
           });
  });
  return found == tape.ops.end() ? nullptr : &*found;
}

}  // namespace

MaybeDiagnosis unwritten_result(const Scene& read) {
  const Spot& spot = read.candidate;
  if (!spot.timeline->is_graph_memory(spot.use->storage) || spot.writer()) return {};
  const Op* maker = maker_of(spot.use->storage, spot.timeline->tape());
  if (maker == nullptr || (spot.in_graph() && maker->graph == spot.op().graph)) return {};
  if (has_run(*spot.timeline, maker->graph, spot.at)) return {};
  Diagnosis diagnosis{
      .cause = Cause::NotReplayed,
      .certain = true,
      .source = spot.op().source,
      .message = concat("a graph's ", describe(*spot.use),
                        " is read before the graph has run; a capture computes nothing"),
      .fix = kReplayOnce,
      .evidence = {{"made_by", op_json(*maker)}}};
  add_line(diagnosis, "it is captured", maker->source);
  return diagnosis;
}

MaybeDiagnosis only_captured(const Outcome& fault, const Timeline& reference,
                             const Timeline& candidate) {
  const Tape& tape = candidate.tape();
  const std::vector<Moment>& moments = candidate.moments();
  const auto end = static_cast<std::size_t>(
      std::ranges::find_if(moments,
                           [&fault](const Moment& moment) { return moment.step > fault.step; }) -
      moments.begin());
  for (const Event& event : tape.events) {
    if (event.type != Event::Type::Capture || !event.inside_step || event.step != fault.step)
      continue;
    if (has_run(candidate, event.index, end)) continue;
    // A loop may well capture in one step what it first needs in the next.
    for (const int index : tape.graphs.at(event.index).ops) {
      const Op& op = tape.ops.at(index);
      if (op.probe || op.is_view || op.outputs.empty()) continue;
      if (find_calls(reference, fault.step, op).size() <=
          find_calls(candidate, fault.step, op).size())
        break;
      return Diagnosis{
          .cause = Cause::NotReplayed,
          .certain = true,
          .source = op.source,
          .message = "this step captures a graph and does not replay it, so its work is never done",
          .fix = kReplayOnce,
          .evidence = {{"only_in_eager", op_json(op)}}};
    }
  }
  return {};
}

}  // namespace gradaudit::causes
