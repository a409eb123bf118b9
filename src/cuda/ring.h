// The probe log as it lies in device memory, and the launches that append to it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "src/sums.h"
#include "src/view.h"

namespace gradaudit::cuda {

using Counter = unsigned long long;  // NOLINT(google-runtime-int): the type of CUDA's atomics.

inline constexpr Counter kNone = ~Counter{0};

struct RingEntry {
  Counter ticket;   // Which probe wrote it.
  Counter launch;   // How often that probe's scratch has been used, from 1: a graph's replay.
  Counter slot;     // Where its values are, or kNone.
  Counter kept;     // Scratch::kept after this launch.
  Counter skipped;  // Nonzero if the probe's `unless` flag was set.
  Sums sums;
};

struct RingHeader {
  Counter claimed;   // Entries handed to kernels so far.
  Counter lost;      // Launches that found the ring full.
  Counter released;  // Entries that the host has read. Only the host writes it.
};

// Entry number n lies at n % capacity, and is whole once commits[n % capacity] is n + 1.
struct Ring {
  RingHeader* header;
  Counter* commits;
  RingEntry* entries;
  Counter capacity;
};

// Where one launch's blocks meet. It starts zeroed, and each launch leaves `sums` and `finished`
// zeroed. Launches that may overlap must not share one.
struct Scratch {
  Sums sums;
  Counter entry;  // The entry that the running launch claimed, or kNone.
  Counter finished;
  Counter launches;
  Counter slot;      // The slot of values that the running launch claimed, or kNone.
  Counter kept;      // Slots claimed so far.
  Counter released;  // Slots that the host has read. Only the host writes it.
};

struct Launch {
  Ring ring;
  Scratch* scratch;
  Counter ticket;
  const float* unless;  // May be null.
  std::byte* values;    // `slots` copies of the tensor; null if only the fingerprint is wanted.
  Counter slots;        // 0 if `values` holds one copy and serves this launch alone.
};

// Enqueues one kernel, which appends the fingerprint.
void launch_fingerprint(const View& view, const Launch& launch, int multiprocessors,
                        cudaStream_t stream);

// Enqueues the copy of the values. It goes before the fingerprint, whose commit covers both.
void launch_copy(const View& view, const Launch& launch, int multiprocessors, cudaStream_t stream);

}  // namespace gradaudit::cuda
