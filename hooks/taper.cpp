#include "hooks/taper.h"

#include <ATen/core/Tensor.h>

#include <utility>

#include "hooks/ops.h"
#include "hooks/tensors.h"

namespace gradaudit {
namespace {

// For the tensors of all ops of a step. The log takes device memory only once it is used.
constexpr LogLimits kLimits{.records = std::size_t{1} << 17};

}  // namespace

Taper::Taper()
    : recorder_(std::make_shared<ProbeRecorder>(Keep::Fingerprint, true, kLimits)),
      enrolment_(recorder_) {}

std::optional<Use> Taper::use(const at::Tensor& tensor, std::string argument, int position,
                              bool on_host, bool fingerprint) {
  if (why_unreadable(tensor) || tensor._is_zerotensor() || tensor.numel() == 0) return std::nullopt;
  Use use{.argument = std::move(argument),
          .position = position,
          .storage = reinterpret_cast<StorageId>(tensor.storage().unsafeGetStorageImpl()),
          .offset = tensor.storage_offset(),
          .shape = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .dtype = view_of(tensor).dtype,
          .on_host = on_host};
  if (fingerprint) {
    use.slot = slots_++;
    observe(tensor, {std::to_string(use.slot), Kind::Value}, enrolment_.id());
  }
  return use;
}

int Taper::add_op(Op op) {
  const auto index = static_cast<int>(tape.ops.size());
  if (op.graph != kNoGraph && !op.escaped) tape.graphs.at(op.graph).ops.push_back(index);
  tape.ops.push_back(std::move(op));
  return index;
}

void Taper::collect(bool keep) {
  Reading reading = recorder_->read();
  lost_ = lost_ || (keep && reading.lost > 0);
  for (Record& record : reading.records) {
    // A host scalar in a graph is read only at the capture, however early that was.
    const bool at_capture = record.device == kHost && record.shape.empty() && record.replay <= 1;
    if (!keep && !at_capture) continue;
    tape.fingerprints[{std::stoll(record.site.name), record.replay}] =
        std::move(record.fingerprint);
  }
}

Tape Taper::finish() {
  if (lost_) tape.events.clear();
  return std::exchange(tape, {});
}

}  // namespace gradaudit
