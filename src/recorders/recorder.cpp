#include "src/recorders/recorder.h"

#include <stdexcept>
#include <utility>

namespace gradaudit {
namespace {

struct Registry {
  Platform platform;  // Set once, before there is any recorder.
  std::mutex guard;   // Held for all below.
  std::map<RecorderId, std::shared_ptr<Recorder>> recorders;
  RecorderId last_id = kAuditRecorder;
  Origin tape;
};

// Never destroyed: hooks may fire while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

void set_platform(Platform platform) {
  registry().platform = std::move(platform);
}

Recorder::Recorder(LogLimits limits) : log_(limits, registry().platform.parallel_for) {}

Reading Recorder::read(std::optional<std::pair<int, cuda::Stream>> stream) {
  return log_.read([&stream](int device) {
    return stream && stream->first == device ? stream->second
                                             : registry().platform.current_stream(device);
  });
}

bool Recorder::cut() {
  return log_.cut(registry().platform.current_stream);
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

Origin running_tape() {
  const std::scoped_lock lock(registry().guard);
  return registry().tape;
}

void set_running_tape(std::uint64_t tape, int replay) {
  const std::scoped_lock lock(registry().guard);
  registry().tape = {.tape = tape, .replay = replay};
}

}  // namespace gradaudit
