// Builds an op tape, and takes the fingerprints of its ops' tensors.
#pragma once

#include <memory>
#include <string>

#include "hooks/probe.h"
#include "src/tape.h"

namespace gradaudit {

// Not thread-safe.
class Taper {
 public:
  Taper();

  // Describes a tensor, if probes can read it, and enqueues its fingerprint if asked. The caller
  // sees to it that no storage's address is used twice.
  std::optional<Use> use(const at::Tensor& tensor, std::string argument, int position, bool on_host,
                         bool fingerprint);

  // Joins the op to its graph, unless it has none or escaped. Returns its index.
  int add_op(Op op);

  // Collects the fingerprints taken so far, or drops them. The caller has waited for all streams.
  void collect(bool keep);

  // Without events if any fingerprint was lost: a walk could not trust it.
  Tape finish();

  Tape tape;

 private:
  std::shared_ptr<ProbeRecorder> recorder_;
  Enrolment enrolment_;
  std::int64_t slots_ = 0;
  bool lost_ = false;
};

}  // namespace gradaudit
