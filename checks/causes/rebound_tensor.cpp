// A parameter, `.grad`, buffer or attribute now lives elsewhere than the graph thinks.
#include <algorithm>

#include "checks/causes/causes.h"
#include "src/text.h"

namespace gradaudit::causes {
namespace {

constexpr const char* kInPlace =
    "update it in place, as with tensor.copy_(new); do not assign to it";

bool writes(const Op& op, StorageId storage) {
  return !op.is_view && std::ranges::find(op.outputs, storage, &Use::storage) != op.outputs.end();
}

const Op* graph_writer(const Tape& tape, const TapedGraph& graph, StorageId storage) {
  for (const int index : graph.ops) {
    if (writes(tape.ops[index], storage)) return &tape.ops[index];
  }
  return nullptr;
}

StorageId bound_to(const Bindings& bindings, const std::string& name) {
  const auto found = bindings.storages.find(name);
  return found == bindings.storages.end() ? 0 : found->second;
}

// The line that gave a name its new tensor, or dropped its old one.
std::optional<Source> rebinding_line(const Tape& tape, StorageId old, StorageId current) {
  for (const Op& op : tape.ops) {
    if (writes(op, current) && op.outputs[0].argument.empty()) return op.source;
  }
  const auto released = tape.released.find(old);
  return released == tape.released.end() ? std::nullopt : std::optional(released->second);
}

Diagnosis rebound(const std::string& name, StorageId old, StorageId current, const Tape& tape,
                  const Op& user) {
  const bool is_grad = name.ends_with(".grad");
  const std::optional<Source> line = rebinding_line(tape, old, current);
  Diagnosis diagnosis{
      .cause = Cause::ReboundTensor,
      .certain = true,
      .source = line ? line : user.source,
      .message = concat(name, current == 0 ? " is now None" : " is now another tensor",
                        ", and the graph's ", user.name, " still uses the one of the capture"),
      .fix = is_grad && current == 0
                 ? "after the capture, clear gradients with zero_grad(set_to_none=False), or "
                   "inside the captured step"
                 : kInPlace,
      .evidence = {{"name", name}, {"op", user.name}}};
  add_line(diagnosis, "the graph uses it", user.source);
  return diagnosis;
}

}  // namespace

MaybeDiagnosis rebound_name(const Scene& read) {
  const Spot& spot = read.candidate;
  const Tape& tape = spot.timeline->tape();
  const Bindings* now = spot.moment().bindings;
  if (now == nullptr) return {};
  const StorageId storage = spot.use->storage;
  if (spot.in_graph()) {
    // The graph reads what a name pointed at.
    const TapedGraph& graph = tape.graphs[spot.op().graph];
    if (spot.timeline->is_graph_memory(storage)) return {};
    for (const Bindings* then : {&graph.before, &graph.after}) {
      const std::string name = name_of(storage, *then);
      const StorageId current = bound_to(*now, name);
      if (!name.empty() && current != storage)
        return rebound(name, storage, current, tape, spot.op());
    }
    return {};
  }
  // Eager code reads what a name points at, and the graph writes elsewhere.
  const std::string name = name_of(storage, *now);
  for (const TapedGraph& graph : tape.graphs) {
    if (name.empty() || graph_writer(tape, graph, storage) != nullptr) return {};
  }
  for (const TapedGraph& graph : tape.graphs) {
    const StorageId old = bound_to(graph.after, name);
    if (const Op* writer = graph_writer(tape, graph, old)) {
      return rebound(name, old, storage, tape, *writer);
    }
  }
  return {};
}

MaybeDiagnosis rebound_state(const Scene& read) {
  const auto eager = read.reference.writer();
  if (!eager || !is_unrefreshed(read.candidate)) return {};
  // Eager reads what an earlier call of the function made. The graph makes that too, elsewhere.
  const Tape& tape = read.candidate.timeline->tape();
  const Op& reader = read.candidate.op();
  for (const int index : tape.graphs[reader.graph].ops) {
    const Op& op = tape.ops[index];
    if (&op < &reader || !same_call(op, eager->op())) continue;
    Diagnosis diagnosis{
        .cause = Cause::ReboundTensor,
        .certain = true,
        .source = op.source,
        .message =
            concat("each call makes a new ", describe(*read.candidate.use), " with ", op.name,
                   " for the next, but every replay reads the one from before the capture"),
        .fix = kInPlace,
        .evidence = {{"op", reader.name}, {"made_by", op_json(op)}}};
    add_line(diagnosis, "the graph reads it", reader.source);
    return diagnosis;
  }
  return {};
}

MaybeDiagnosis rebound_argument(const Scene& read) {
  const Spot& spot = read.candidate;
  const auto eager = read.reference.writer();
  if (!eager || eager->use->argument.empty()) return {};
  const auto& moments = spot.timeline->moments();
  std::set<StorageId> copies;
  for (std::size_t at = 0; at < spot.at; ++at) {
    const Op& op = *moments[at].op;
    if (writes(op, spot.use->storage)) copies.clear();
    if (moments[at].replay == 0 && op.name == "aten.copy_" && op.inputs.size() == 1 &&
        op.inputs[0].storage == spot.use->storage && !op.outputs.empty()) {
      copies.insert(op.outputs[0].storage);
    }
    const auto writes_copy = [&op](StorageId copy) { return writes(op, copy); };
    if (moments[at].replay > 0 && same_call(op, eager->op()) &&
        std::ranges::any_of(copies, writes_copy)) {
      return Diagnosis{.cause = Cause::ReboundTensor,
                       .certain = true,
                       .source = op.source,
                       .message = concat(op.name,
                                         " updates an argument in place, but the graph "
                                         "updates its own static copy of it"),
                       .fix = "let the function refer to that tensor directly; do not pass it in",
                       .evidence = {{"op", op.name}}};
    }
  }
  return {};
}

MaybeDiagnosis replaced_parameter(const Outcome& fault, const Timeline& candidate) {
  const std::string& name = fault.site().name;
  for (const Moment& moment : candidate.moments()) {
    if (!moment.in(fault.step) || moment.replay == 0 || moment.op->probe) continue;
    const StorageId old = bound_to(candidate.tape().graphs[moment.op->graph].before, name);
    const StorageId current = bound_to(*moment.bindings, name);
    if (current != old && std::ranges::count(moment.op->inputs, old, &Use::storage) > 0) {
      return rebound(name, old, current, candidate.tape(), *moment.op);
    }
  }
  return {};
}

MaybeDiagnosis dropped_grad(const Outcome& fault, const Timeline& candidate) {
  if (fault.mismatch != Mismatch::OnlyInReference) return {};
  const Tape& tape = candidate.tape();
  const std::string name = fault.site().name + ".grad";
  for (const Moment& moment : candidate.moments()) {
    if (moment.step != fault.step || moment.replay == 0) continue;
    const StorageId old = bound_to(tape.graphs[moment.op->graph].after, name);
    if (!writes(*moment.op, old)) continue;
    // It may also have been dropped after this replay.
    if (bound_to(*moment.bindings, name) != old || tape.released.contains(old)) {
      return rebound(name, old, 0, tape, *moment.op);
    }
  }
  return {};
}

}  // namespace gradaudit::causes
