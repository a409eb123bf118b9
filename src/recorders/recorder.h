// Receives what probes see.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "src/log.h"

namespace gradaudit {

// Probes name their recorder by id, because they outlive it in graphs, tapes and compiled code.
using RecorderId = std::int64_t;

// An audit's recorder always has this id, so that compiled code is the same in every run.
inline constexpr RecorderId kAuditRecorder = 0;

enum class Keep : std::uint8_t { Nothing, Fingerprint, Values, Anchor };

// What recorders need of the framework. The hooks give it as they load.
struct Platform {
  Log::StreamOf current_stream;
  cpu::ParallelFor parallel_for;
};

void set_platform(Platform platform);

class Recorder {
 public:
  explicit Recorder(LogLimits limits);
  virtual ~Recorder() = default;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // Whether it cares for this site at all. If not, it must be told nothing more of it.
  virtual bool selects(const Site& /*site*/) { return true; }

  // Called on any thread.
  virtual Keep wants(const Site& site, const Origin& origin) = 0;

  // Where the site's tensor lies in a whole one, if it is to be read by those positions too.
  virtual std::shared_ptr<const Placement> placement_of(const Site& /*site*/) { return nullptr; }

  void append(const ProbeCall& call) { log_.append(call); }
  void flush() { log_.flush(); }

  // Notes that a site held a tensor that cannot be read; `what` is like "a sparse tensor".
  virtual void refuse(const Site& site, const std::string& what) = 0;

 protected:
  // Waits for `stream` on `device`, and for the current stream of any other device in use.
  Reading read(std::optional<std::pair<int, cuda::Stream>> stream = std::nullopt);

  // The halves of a read on the current streams; see Log.
  bool cut();
  Reading collect() { return log_.collect(); }

 private:
  Log log_;
};

// Makes a recorder reachable by id while it lives.
class Enrolment {
 public:
  // Without an `id` it takes a new one. Throws if `id` is in use.
  explicit Enrolment(std::shared_ptr<Recorder> recorder, std::optional<RecorderId> id = {});
  ~Enrolment();
  Enrolment(const Enrolment&) = delete;
  Enrolment& operator=(const Enrolment&) = delete;

  [[nodiscard]] RecorderId id() const { return id_; }

 private:
  RecorderId id_;
};

// Null once its enrolment has ended.
std::shared_ptr<Recorder> find_recorder(RecorderId id);

// Tells recorders that observations now come from a replay of an op tape; tape 0 ends that. Like a
// CUDA capture it spans threads, as autograd does.
void set_running_tape(std::uint64_t tape, int replay);
Origin running_tape();

}  // namespace gradaudit
