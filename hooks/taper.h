// Builds an op tape, and takes the fingerprints of its ops' tensors.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "hooks/call.h"
#include "hooks/storages.h"
#include "src/recorders/probe.h"
#include "src/tape.h"

namespace gradaudit {

// What a stack of Python frames says of the ops that it calls.
struct Caller {
  std::optional<Source> source;
  std::string origin;
  bool is_autograd_callback = false;  // Whether a backward has called it, but not as a hook.
  bool calls_hook = false;
};

// Not thread-safe.
class Taper {
 public:
  // `device` is the one under audit. Unless `detailed`, no probe is taped, no fingerprint is taken,
  // and views need not be shown to it. Its log takes device memory only once it is used.
  Taper(int device, bool detailed, std::size_t records);

  // Returns the graph's index.
  int begin_graph(Bindings before);

  // Before a call runs. Returns nothing for one that does not belong on the tape.
  std::optional<Op> begin_op(const Call& call);

  // After it has run. Returns the op's index. It joins `graph` if it worked on the device, and
  // `is_captured` says that its stream was part of the capture.
  int end_op(Op op, const Call& call, const c10::IValue& result, const Caller& caller, int graph,
             bool is_captured);

  // After a step that replayed the graph: notes its calls whose results outlive the step, and lie
  // in none of the `seen` storages.
  void note_unwatched_writes(int graph, const std::unordered_set<StorageId>& seen,
                             const HeldTensors& held);

  // Collects the fingerprints taken so far, or drops them. The caller has waited for all streams.
  void collect(bool keep);

  // Without events if any fingerprint was lost: a walk could not trust it.
  Tape finish();

  // The device's current one.
  [[nodiscard]] std::uint64_t stream() const;

  Tape tape;
  Storages storages;

 private:
  [[nodiscard]] bool is_on_device(const at::Tensor& tensor) const;
  void add_uses(const std::vector<Operand>& operands, bool fingerprint, std::vector<Use>& uses);
  void place(Op& op, const Caller& caller);
  void join_graph(Op& op, const std::vector<Operand>& operands, bool is_captured);

  int device_;
  bool detailed_;
  std::shared_ptr<ProbeRecorder> recorder_;
  Enrolment enrolment_;
  std::int64_t slots_ = 0;
  std::unordered_map<std::uint64_t, Source> forward_lines_;  // By autograd node's number.
  std::optional<Source> latest_line_;
};

}  // namespace gradaudit
