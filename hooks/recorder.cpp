#include "hooks/recorder.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <stdexcept>
#include <utility>

#include "hooks/tensors.h"

namespace gradaudit {
namespace {

struct Registry {
  std::mutex guard;
  std::map<RecorderId, std::shared_ptr<Recorder>> recorders;
  RecorderId last_id = kAuditRecorder;
  Origin tape;
};

// Never destroyed: hooks may fire while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

Origin running_tape() {
  const std::scoped_lock lock(registry().guard);
  return registry().tape;
}

void on_torch_threads(std::int64_t count, const cpu::Work& work) {
  at::parallel_for(0, count, 1, work);
}

}  // namespace

Recorder::Recorder(LogLimits limits) : log_(limits, on_torch_threads) {}

void Recorder::record(const at::Tensor& tensor, const Site& site, const at::Tensor* unless,
                      const std::function<void()>& before_reading) {
  Observation observation;
  observation.site = site;
  observation.requires_grad = tensor.requires_grad();
  if (tensor.is_cuda()) {
    observation.device = static_cast<std::uint8_t>(tensor.get_device());
    observation.stream = current_stream(observation.device);
    observation.origin.capture = cuda::capture_id(observation.device, observation.stream);
  }
  if (observation.origin.capture == 0) observation.origin = running_tape();

  const Keep keep = wants(site, observation.origin);
  if (keep == Keep::Nothing) return;
  observation.keep_values = keep == Keep::Values;
  if (unless != nullptr) {
    TORCH_CHECK(unless->device() == tensor.device() && unless->numel() == 1,
                "a probe's flag must be one number on the device of its tensor");
    observation.unless = unless->const_data_ptr<float>();
  }
  const bool needs_copy = tensor.dim() > kMaxViewDims;
  if (before_reading) {
    observation.may_wait = tensor.is_cuda() && !needs_copy && !observation.keep_values;
    if (!observation.may_wait) before_reading();
  }
  const at::Tensor copy = needs_copy ? tensor.contiguous() : at::Tensor();
  observation.view = view_of(needs_copy ? copy : tensor);
  log_.append(observation);
}

Reading Recorder::read(std::optional<std::pair<int, cuda::Stream>> stream) {
  return log_.read([&stream](int device) {
    return stream && stream->first == device ? stream->second : current_stream(device);
  });
}

bool Recorder::cut() {
  return log_.cut(current_stream);
}

Enrolment::Enrolment(std::shared_ptr<Recorder> recorder, std::optional<RecorderId> id) {
  const std::scoped_lock lock(registry().guard);
  id_ = id ? *id : ++registry().last_id;
  if (!registry().recorders.emplace(id_, std::move(recorder)).second) {
    throw std::logic_error("a recorder with this id is already open");
  }
}

Enrolment::~Enrolment() {
  const std::scoped_lock lock(registry().guard);
  registry().recorders.erase(id_);
}

std::shared_ptr<Recorder> find_recorder(RecorderId id) {
  const std::scoped_lock lock(registry().guard);
  const auto found = registry().recorders.find(id);
  return found == registry().recorders.end() ? nullptr : found->second;
}

void set_running_tape(std::uint64_t tape, int replay) {
  const std::scoped_lock lock(registry().guard);
  registry().tape = {.tape = tape, .replay = replay};
}

}  // namespace gradaudit
