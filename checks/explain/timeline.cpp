#include "checks/explain/timeline.h"

#include <algorithm>
#include <cmath>

namespace gradaudit {
namespace {

// The bytes of its storage that a tensor spans.
std::pair<std::int64_t, std::int64_t> extent(const Use& use) {
  std::int64_t last = use.offset;
  for (std::size_t dim = 0; dim < use.shape.size(); ++dim) {
    last += (use.shape[dim] - 1) * use.strides[dim];
  }
  const auto size = static_cast<std::int64_t>(info(use.dtype).size);
  return {use.offset * size, (last + 1) * size};
}

template <typename Test>
std::optional<Spot> latest_output(const Spot& from, bool of_views, const Test& test) {
  for (std::size_t at = from.at; at-- > 0;) {
    const Op& op = *from.timeline->moments()[at].op;
    if (op.is_view != of_views) continue;
    for (const Use& output : op.outputs) {
      if (output.storage == from.use->storage && test(output, *from.use)) {
        return Spot{from.timeline, at, &output};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

bool overlap(const Use& one, const Use& other) {
  return one.storage == other.storage && extent(one).first < extent(other).second &&
         extent(other).first < extent(one).second;
}

bool same_window(const Use& one, const Use& other) {
  return one.offset == other.offset && one.shape == other.shape && one.strides == other.strides;
}

const Moment& Spot::moment() const {
  return timeline->moments()[at];
}

const Fingerprint* Spot::fingerprint() const {
  const auto& fingerprints = timeline->tape().fingerprints;
  auto found = fingerprints.find({use->slot, moment().replay});
  // A host scalar was read once, at the capture, as the kernel that takes it was.
  if (found == fingerprints.end() && use->on_host && use->shape.empty()) {
    found = fingerprints.lower_bound({use->slot, 0});
    if (found != fingerprints.end() && found->first.first != use->slot) return nullptr;
  }
  return found == fingerprints.end() ? nullptr : &found->second;
}

std::optional<Spot> Spot::writer() const {
  return latest_output(*this, false, overlap);
}

std::optional<Spot> Spot::viewer() const {
  return latest_output(*this, true, same_window);
}

bool agree(const Spot& one, const Spot& other) {
  return one.fingerprint() != nullptr && other.fingerprint() != nullptr && !differ(one, other);
}

bool differ(const Spot& one, const Spot& other) {
  const Fingerprint* left = one.fingerprint();
  const Fingerprint* right = other.fingerprint();
  if (left == nullptr || right == nullptr) return false;
  return left->hash != right->hash ||
         element_count(one.use->shape) != element_count(other.use->shape);
}

double error_between(const Spot& reference, const Spot& candidate) {
  if (!differ(reference, candidate)) return 0;
  const Fingerprint& expected = *reference.fingerprint();
  const Fingerprint& got = *candidate.fingerprint();
  if (reference.use->shape != candidate.use->shape ||
      expected.nonfinite_hash != got.nonfinite_hash) {
    return INFINITY;
  }
  return distance(expected, got).relative();
}

Timeline::Timeline(const Tape& tape) : tape_(tape) {
  const Bindings* bindings = nullptr;
  for (const Event& event : tape.events) {
    if (event.type == Event::Type::Op) {
      const Op& op = tape.ops.at(event.index);
      moments_.push_back({&op, event.step, event.inside_step, 0, bindings, op.stream});
    } else if (event.type == Event::Type::Capture) {
      captures_[event.index] = moments_.size();
    } else {
      bindings = &event.bindings;
      const TapedGraph& graph = tape.graphs.at(event.index);
      for (const int index : graph.ops) {
        const Op& op = tape.ops.at(index);
        const std::uint64_t stream = op.stream == graph.stream ? event.stream : op.stream;
        moments_.push_back({&op, event.step, event.inside_step, event.replay, bindings, stream});
      }
    }
  }
  for (const TapedGraph& graph : tape.graphs) {
    for (const int index : graph.ops) {
      const Op& op = tape.ops.at(index);
      for (const Use& output : op.outputs) {
        if (!op.is_view && output.argument.empty()) graph_memory_.insert(output.storage);
      }
    }
  }
}

std::optional<Spot> Timeline::probe(const Site& site, int step, int occurrence) const {
  std::optional<Spot> found;
  for (std::size_t at = 0; at < moments_.size(); ++at) {
    const Op& op = *moments_[at].op;
    if (!moments_[at].in(step) || op.probe != site || op.inputs.empty()) continue;
    found = Spot{this, at, op.inputs.data()};
    if (occurrence-- == 0) return found;
  }
  return found;
}

int Timeline::count(const std::string& name, int step) const {
  return static_cast<int>(std::ranges::count_if(
      moments_, [&](const Moment& moment) { return moment.in(step) && moment.op->name == name; }));
}

bool Timeline::is_graph_memory(StorageId storage) const {
  return graph_memory_.contains(storage);
}

bool Timeline::is_freed(StorageId storage) const {
  return std::ranges::find(tape_.freed, storage, &FreedUse::storage) != tape_.freed.end();
}

std::size_t Timeline::capture_position(int graph) const {
  const auto found = captures_.find(graph);
  return found == captures_.end() ? 0 : found->second;
}

}  // namespace gradaudit
