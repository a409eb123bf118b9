// The graph reads a buffer that the loop no longer refreshes.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

// The same tensor of the same call, in a step next to this one.
std::optional<Spot> in_neighbour_step(const Spot& spot) {
  const int step = spot.moment().step;
  const std::vector<std::size_t> own = find_calls(*spot.timeline, step, spot.op());
  // Counted from the end, since a first step may follow a warm-up.
  const auto from_end = static_cast<std::size_t>(own.end() - std::ranges::find(own, spot.at));
  const auto input = static_cast<std::size_t>(spot.use - spot.op().inputs.data());
  for (const int other : {step - 1, step + 1}) {
    const std::vector<std::size_t> calls = find_calls(*spot.timeline, other, spot.op());
    if (calls.size() < from_end) continue;
    const std::size_t at = calls[calls.size() - from_end];
    const std::vector<Use>& inputs = spot.timeline->moments()[at].op->inputs;
    if (input < inputs.size()) return Spot{spot.timeline, at, &inputs[input]};
  }
  return std::nullopt;
}

}  // namespace

bool is_unrefreshed(const Spot& candidate) {
  const Timeline& timeline = *candidate.timeline;
  if (!candidate.in_graph() || timeline.is_graph_memory(candidate.use->storage)) return false;
  std::size_t since = timeline.capture_position(candidate.op().graph);
  for (std::size_t at = candidate.at; at-- > since;) {
    if (timeline.moments()[at].op != &candidate.op()) continue;
    // Something outside ATen may have refreshed it.
    const Spot before{&timeline, at, candidate.use};
    if (differ(before, candidate) && !timeline.is_freed(candidate.use->storage)) return false;
    since = at;
    break;
  }
  const auto writer = candidate.writer();
  return !writer || writer->at < since;
}

MaybeDiagnosis stale_buffer(const Scene& read) {
  if (!is_unrefreshed(read.candidate)) return {};
  const auto eager = read.reference.writer();
  const auto neighbour = in_neighbour_step(read.reference);
  const bool changes = neighbour && differ(*neighbour, read.reference);
  const bool is_fed = eager && eager->moment().step == read.reference.moment().step;
  // A constant that was freed has been overwritten; it has not gone stale.
  if (!changes && (!is_fed || read.candidate.timeline->is_freed(read.candidate.use->storage))) {
    return {};
  }
  const Op& reader = read.candidate.op();
  Diagnosis diagnosis{
      .cause = Cause::StaleInput,
      .certain = true,
      .source = reader.source,
      .message = concat("the graph reads a ", describe(*read.candidate.use),
                        " that nothing has refreshed; eager reads new values there"),
      .fix =
          "copy new values into the captured tensor, as with static.copy_(new), or pass it as "
          "an argument of the captured function",
      .evidence = {{"shape", read.candidate.use->shape}}};
  if (!eager) return diagnosis;
  const Op& maker = eager->op();
  if (maker.name == "aten._to_copy" && maker.source == read.reference.op().source &&
      maker.inputs.size() == 1 && maker.inputs[0].dtype != eager->use->dtype) {
    diagnosis.message = concat("the graph reads a ", describe(*read.candidate.use),
                               " cast that autocast cached before the capture; eager casts anew");
    diagnosis.fix = "enter autocast inside the captured step, or give it cache_enabled=False";
  }
  add_line(diagnosis, "eager's values are made", maker.source);
  return diagnosis;
}

}  // namespace gradaudit::causes
