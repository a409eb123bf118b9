// Brings entries of a ring to the host.
#pragma once

#include <mutex>
#include <span>

#include "src/cuda/ring.h"
#include "src/fingerprint.h"

namespace gradaudit::cuda {

// Neighbouring entries, in the process's one buffer of pinned memory, which spares the driver a
// staging copy. A second batch waits until the first is gone.
class Batch {
 public:
  // No power of two: the pieces of a sketch lie this far apart, and would share a cache set.
  static constexpr std::uint64_t kMostEntries = 500;

  // Allocates the buffer, which may hold up other streams' work. Needs a Scope.
  static void prepare();

  // Waits until the entries are whole, copies them, and enqueues what zeroes them in the ring.
  Batch(const Ring& ring, std::uint64_t place, std::uint64_t count, cudaStream_t stream);

  [[nodiscard]] const RingEntry& entry(std::size_t number) const { return entries_[number]; }
  [[nodiscard]] Fingerprint fingerprint(std::size_t number) const;

 private:
  std::unique_lock<std::mutex> lock_;
  std::span<const RingEntry> entries_;
};

}  // namespace gradaudit::cuda
