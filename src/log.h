// The probe log: takes observations from any thread and device, and gives them back in order.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "src/cpu/fingerprint.h"
#include "src/cuda/device_log.h"
#include "src/record.h"

namespace gradaudit {

// How much a CUDA device holds between two reads. The host's part has no limit.
struct LogLimits {
  std::size_t records = 8192;
  // A captured probe that keeps values has room for as many replays as fit in `value_bytes`, and
  // for at least `value_replays`.
  std::size_t value_bytes = std::size_t{16} << 20;
  std::size_t value_replays = 1;
  bool values_on_host = false;  // Kernels then write them to pinned memory, which is slow.
};

// The graph that an observation is part of.
struct Origin {
  std::uint64_t capture = 0;  // A CUDA capture's id, if the observation is being captured.
  std::uint64_t tape = 0;     // Otherwise the id of the op tape that is running, if one is,
  int replay = 0;             // and which of its replays this is.

  [[nodiscard]] bool in_graph() const { return capture != 0 || tape != 0; }
};

struct ProbeCall {
  Site site;
  View view;
  int device = kHost;
  bool requires_grad = false;
  cuda::Stream stream = nullptr;
  Origin origin;
  bool keep_values = false;
  // Then a GPU only lends the values. On the host, tensors with one fingerprint share a copy,
  // though they may differ in the signs of zeros and the bits of NaNs.
  bool is_anchor = false;
  const float* unless = nullptr;  // On `device`. Nonzero there drops the observation.
  bool may_wait = false;  // For `Log::flush`, because nothing changes the tensor until then.
  std::shared_ptr<const Placement> placement;
};

struct Reading {
  std::vector<Record> records;
  std::uint64_t lost = 0;         // Observations that found the log full.
  std::uint64_t lost_values = 0;  // Records whose values found no room.
};

class Log {
 public:
  explicit Log(LogLimits limits = {}, cpu::ParallelFor parallel_for = nullptr);

  // Reads a host tensor at once. For a CUDA tensor it only enqueues.
  void append(const ProbeCall& call);

  // Enqueues the appends that were allowed to wait.
  void flush();

  using StreamOf = std::function<cuda::Stream(int device)>;

  // Takes all that was observed since the last read. Each replay's records stand together, in the
  // order in which they were enqueued. Waits for one stream of each device in use.
  Reading read(const StreamOf& stream_of);

  // A read in two halves, so that the costly second can run while a GPU works on. `cut` waits and
  // ends a reading, and says whether the devices have room for it to lie a while. `collect` takes
  // the oldest such reading; all must be collected before a `read`.
  bool cut(const StreamOf& stream_of);
  Reading collect();

 private:
  // Counts the observations of one replay, or eager's.
  struct Counts {
    int graph = 0;
    int replay = 0;
    int order = 0;
    std::unordered_map<std::string, int> invocations;
  };

  // Records are sorted by it. An eager record stands at its ticket; a replay stands behind the
  // last eager record that ran before it.
  struct Position {
    std::uint64_t ticket = 0;
    std::uint64_t replay_start = 0;
    int order = 0;

    auto operator<=>(const Position&) const = default;
  };

  struct Pending {
    // Of all that share the entry, with their tickets.
    std::vector<std::pair<std::uint64_t, Label>> labels;
    bool captured = false;  // Then every replay uses it again.
  };

  using Placed = std::pair<Position, Record>;

  struct Cut {
    std::vector<Placed> placed;  // At first, the host's records.
    std::map<int, cuda::Mark> marks;
  };

  Cut make_cut(const StreamOf& stream_of);
  Reading take(Cut cut, const StreamOf& stream_of);
  Label label(const ProbeCall& call);
  void append_on_device(const ProbeCall& call);
  void place(const std::vector<cuda::Entry>& entries, std::vector<Placed>& placed);

  const LogLimits limits_;
  const cpu::ParallelFor parallel_for_;

  std::mutex guard_;  // Held for all below.
  std::uint64_t tickets_ = 0;
  Counts eager_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Counts> graphs_;  // By capture and tape.
  std::vector<Placed> unread_;
  std::deque<Cut> cuts_;
  std::unordered_map<std::uint64_t, Pending> pending_;  // By ticket.
  std::map<int, std::unique_ptr<cuda::DeviceLog>> devices_;
  // By hash, type and count.
  std::map<std::tuple<std::uint64_t, DType, std::int64_t>,
           std::weak_ptr<const std::vector<std::byte>>>
      anchors_;
};

}  // namespace gradaudit
