#include "hooks/taper.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <utility>

#include "hooks/ops.h"
#include "hooks/settings.h"

namespace gradaudit {
namespace {

// Of a call to gradaudit::observe on behalf of the audit.
std::optional<Site> probed_site(const Call& call) {
  const std::vector<c10::IValue>& arguments = call.arguments();
  if (call.op().name != "observe" || arguments.at(3).toInt() != kAuditRecorder) return std::nullopt;
  return Site{arguments[1].toStringRef(), static_cast<Kind>(arguments[2].toInt())};
}

}  // namespace

Taper::Taper(int device, bool detailed, std::size_t records)
    : device_(device),
      detailed_(detailed),
      recorder_(
          std::make_shared<ProbeRecorder>(Keep::Fingerprint, true, LogLimits{.records = records})),
      enrolment_(recorder_) {}

std::uint64_t Taper::stream() const {
  return device_ == kHost ? 0 : reinterpret_cast<std::uintptr_t>(current_stream(device_));
}

bool Taper::is_on_device(const at::Tensor& tensor) const {
  return device_ == kHost ? tensor.is_cpu() : tensor.is_cuda();
}

int Taper::begin_graph(Bindings before) {
  tape.graphs.push_back({.stream = stream(), .before = std::move(before)});
  return static_cast<int>(tape.graphs.size()) - 1;
}

void Taper::add_uses(const std::vector<Operand>& operands, bool fingerprint,
                     std::vector<Use>& uses) {
  uses.reserve(operands.size());
  std::vector<Sighting> sightings;
  for (const auto& [argument, position, tensor] : operands) {
    if (why_unreadable(tensor) || tensor._is_zerotensor() || tensor.numel() == 0) continue;
    uses.push_back({.argument = std::string(argument),
                    .position = position,
                    .storage = storages.pin(tensor),
                    .offset = tensor.storage_offset(),
                    .shape = tensor.sizes().vec(),
                    .strides = tensor.strides().vec(),
                    .dtype = view_of(tensor).dtype,
                    .on_host = !is_on_device(tensor)});
    if (!fingerprint) continue;
    uses.back().slot = slots_++;
    sightings.emplace_back(tensor, Site{std::to_string(uses.back().slot), Kind::Value});
  }
  if (!sightings.empty()) observe_together(sightings, enrolment_.id());
}

std::optional<Op> Taper::begin_op(const Call& call) {
  const Signature& signature = call.op();
  if (signature.space == "profiler") return std::nullopt;
  Op op;
  std::vector<Operand> reads = call.reads();
  if (signature.space == "gradaudit") {
    if (detailed_) op.probe = probed_site(call);
    if (!op.probe) return std::nullopt;
    reads.resize(1);
  } else {
    op.settings = settings_of(call);
  }
  op.name = signature.space + "." + signature.name;
  const std::string& overload = signature.schema.overload_name();
  op.overload = op.name + "." + (overload.empty() ? "default" : overload);
  op.is_random = signature.is_random;
  add_uses(reads, detailed_ && !signature.is_view, op.inputs);
  return op;
}

int Taper::end_op(Op op, const Call& call, const c10::IValue& result, const Caller& caller,
                  int graph, bool is_captured) {
  const std::vector<Operand> written = call.writes();
  const std::vector<at::Tensor> results = tensors_in(result);
  const std::vector<bool> is_new =
      call.op().is_constant ? std::vector(results.size(), true) : call.are_new(results);
  op.is_view = written.empty() && !results.empty() && std::ranges::none_of(is_new, std::identity());
  std::vector<Operand> operands;
  for (int i = 0; i < std::ssize(results); ++i) {
    if (op.is_view || is_new[i]) operands.push_back({"", result.isList() ? i : -1, results[i]});
  }
  operands.insert(operands.end(), written.begin(), written.end());
  add_uses(operands, detailed_ && !op.is_view && !call.is_allocation(), op.outputs);
  op.stream = stream();
  op.graph = graph;
  place(op, caller);
  if (graph != kNoGraph) {
    std::ranges::move(call.reads(), std::back_inserter(operands));
    join_graph(op, operands, is_captured);
  }
  tape.ops.push_back(std::move(op));
  return static_cast<int>(tape.ops.size()) - 1;
}

void Taper::place(Op& op, const Caller& caller) {
  const auto node = torch::autograd::get_current_node();
  if (node && !caller.source) {
    const auto forward = forward_lines_.find(node->sequence_nr());
    op.source = forward == forward_lines_.end() ? latest_line_ : forward->second;
    op.origin = node->name();
    op.in_backward = true;
    return;
  }
  // Checkpointing runs forwards within the backward.
  const bool is_forward = !node || caller.is_autograd_callback;
  if (caller.source && is_forward) {
    latest_line_ = caller.source;
    // An op's node is made before the op reaches a dispatch mode.
    forward_lines_.try_emplace(at::sequence_number::peek() - 1, *caller.source);
  }
  op.source = caller.source;
  op.origin = caller.origin;
  op.in_hook = !is_forward || caller.calls_hook;
}

// For the op that is about to be added to the tape.
void Taper::join_graph(Op& op, const std::vector<Operand>& operands, bool is_captured) {
  const auto on_device = [this](const Operand& operand) { return is_on_device(operand.tensor); };
  op.escaped = !op.is_view && !(is_captured && std::ranges::any_of(operands, on_device));
  if (op.escaped) return;
  const auto index = static_cast<int>(tape.ops.size());
  tape.graphs.at(op.graph).ops.push_back(index);
  if (op.is_view) return;
  for (const Operand& operand : operands) {
    if (operand.argument.empty()) {
      storages.note_made(operand.tensor);
    } else if (on_device(operand)) {  // Host scalars are taken by value.
      storages.note_used(operand.tensor, op.graph, index);
    }
  }
}

void Taper::note_unwatched_writes(int graph, const std::unordered_set<StorageId>& seen,
                                  const HeldTensors& held) {
  std::unordered_map<StorageId, const Op*> last_writers;
  for (const Op& op : tape.ops) {
    if (op.graph == kNoGraph || op.escaped || op.is_view || op.probe) continue;
    // What a graph makes and then reads shows in the results that it goes into.
    for (const Use& input : op.inputs) {
      if (storages.is_of_a_graph(input.storage)) last_writers.erase(input.storage);
    }
    if (op.graph != graph || op.name.find("empty") != std::string::npos) continue;
    for (const Use& output : op.outputs) last_writers[output.storage] = &op;
  }
  for (const auto& [storage, op] : last_writers) {
    if (op->in_backward || !op->source || seen.contains(storage) ||
        !storages.is_in_use(storage, held))
      continue;
    tape.unwatched_writes.insert(name_of_call(op->name, *op->source));
  }
}

void Taper::collect(bool keep) {
  Reading reading = recorder_->read();
  if (keep) tape.lost = std::max(tape.lost, reading.lost);
  for (Record& record : reading.records) {
    // A host scalar in a graph is read only at the capture, however early that was.
    const bool at_capture = record.device == kHost && record.shape.empty() && record.replay <= 1;
    if (!keep && !at_capture) continue;
    tape.fingerprints[{std::stoll(record.site.name), record.replay}] =
        std::move(record.fingerprint);
  }
}

Tape Taper::finish() {
  if (tape.lost > 0) tape.events.clear();
  return std::exchange(tape, {});
}

}  // namespace gradaudit
