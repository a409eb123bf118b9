// The part of a probe log that lies on one CUDA device. This header needs no CUDA: a build
// without it links absent.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "src/fingerprint.h"
#include "src/placement.h"
#include "src/site.h"

namespace gradaudit::cuda {

using Stream = void*;  // A cudaStream_t.

// The toolkit's version as 1000 * major + 10 * minor; 0 in a build without CUDA.
int toolkit_version();

// The id of the capture that `stream` is part of; 0 if there is none.
std::uint64_t capture_id(int device, Stream stream);

// Frees the memory of logs that neither a probe nor a graph uses any more. It waits for the device,
// so it must not be called during a capture.
void free_retired();

// How much device memory all logs hold, retired ones included.
std::size_t device_bytes();

struct Request {
  const Site* site = nullptr;
  std::uint64_t ticket = 0;
  Stream stream = nullptr;
  const float* unless = nullptr;  // On the device. Nonzero there marks the entry as skipped.
  std::size_t value_slots = 0;    // How many replays' values a captured probe holds; 0 keeps none.
  bool lends_values = false;      // They then stay on the device.
  bool may_wait = false;          // For `flush`, because nothing changes the tensor until then.
  const Placement* placement = nullptr;
};

// How far a log had come at some time.
struct Mark {
  std::uint64_t end = 0;     // Entries ever started.
  std::uint64_t unread = 0;  // Of those, not yet taken.
  std::uint64_t lost = 0;    // Tensors that found the log full, since the last mark.
};

struct Entry {
  std::uint64_t ticket = 0;
  std::uint64_t launch = 0;  // For a captured probe, its graph's replay, from 1.
  bool skipped = false;
  Fingerprint fingerprint;
  std::shared_ptr<const std::vector<std::byte>> values;
  const std::byte* lent = nullptr;
};

struct Entries {
  std::vector<Entry> entries;     // In the order in which their kernels started.
  std::uint64_t lost_values = 0;  // Launches that found no free slot for their values.
};

// Not thread-safe. Graphs that captured an append keep its memory alive, and may go on replaying.
class DeviceLog {
 public:
  DeviceLog() = default;
  virtual ~DeviceLog() = default;
  DeviceLog(const DeviceLog&) = delete;
  DeviceLog& operator=(const DeviceLog&) = delete;

  // Only enqueues, and may be captured. Returns the ticket of the entry that will hold the
  // fingerprint: an earlier request's, if that read the same memory and no work came between.
  virtual std::uint64_t append(const View& view, const Request& request) = 0;

  // Enqueues the appends that were allowed to wait.
  virtual void flush() = 0;

  // Waits for `stream`.
  virtual Mark mark(Stream stream) = 0;

  // The entries from the last mark that was taken up to this one. Without a stream to copy on, it
  // uses one of its own, and waits for no other work.
  virtual Entries take(const Mark& mark, std::optional<Stream> stream) = 0;
};

std::unique_ptr<DeviceLog> open_log(int device, std::size_t capacity, bool values_on_host);

}  // namespace gradaudit::cuda
