// The probe log as it lies in device memory, and the kernels that work on it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "src/placement.h"

namespace gradaudit::cuda {

using Counter = unsigned long long;  // NOLINT(google-runtime-int): the type of CUDA's atomics.

inline constexpr Counter kNone = ~Counter{0};

struct RingEntry {
  Counter ticket;   // Which probe wrote it.
  Counter launch;   // How often that probe's scratch has been used, from 1: a graph's replay.
  Counter slot;     // Where its values are, or kNone.
  Counter kept;     // Scratch::kept after this launch.
  Counter skipped;  // Nonzero if the probe's `unless` flag was set.
  Totals totals;
  double mask_sketch[kBuckets];
};

// Positions in the ring run up to twice its capacity. One atomic addition to a cursor both claims
// positions and tells whether there was room for them.
struct alignas(Counter) Cursor {
  std::uint32_t limit;  // The first position without room. The oldest unread is a capacity before.
  std::uint32_t next;   // In the upper half, where it may overflow if nobody reads.
};

struct RingHeader {
  Cursor cursor;
  Counter lost;  // Tensors that found the ring full.
};

// An entry, its sketch and its commit are zero until they are claimed. Each block that adds to the
// entry then raises the commit, which reaches kWhole with the last.
//
// Sketches lie in pieces: first each entry's first piece, and so on. Every block adds to every
// bucket, and the cache works through atomics on neighbouring memory one after another.
struct Ring {
  static constexpr std::uint32_t kWhole = 1U << 31U;
  static constexpr std::uint32_t kMostEntries = 1U << 30U;
  static constexpr int kPiece = 4;  // Buckets.

  RingHeader* header;
  std::uint32_t* commits;
  RingEntry* entries;
  double* sketches;
  std::uint32_t capacity;
};

GRADAUDIT_SHARED std::size_t bucket_index(std::size_t entries, std::size_t entry, unsigned bucket) {
  return (bucket / Ring::kPiece * entries + entry) * Ring::kPiece + bucket % Ring::kPiece;
}

// Where one launch's blocks meet. It starts zeroed. Launches that may overlap must not share one.
struct Scratch {
  Counter claim;     // The cursor as the running launch found it; zero between launches.
  unsigned readers;  // Blocks that have seen `claim`.
  Counter launches;
  Counter slot;      // The slot of values that the running launch claimed, or kNone.
  Counter kept;      // Slots claimed so far.
  Counter released;  // Slots that the host has read. Only the host writes it.
};

struct Launch {
  Ring ring;
  Scratch* scratch;
  const float* unless;  // May be null.
  std::byte* values;    // `slots` copies of the tensor; null if only the fingerprint is wanted.
  Counter slots;        // 0 if `values` holds one copy and serves this launch alone.
};

struct Target {
  Layout layout;
  DType dtype;
  Counter ticket;
};

// As many as fit in a kernel's arguments.
inline constexpr std::size_t kMostTargets = 96;

// Whether one kernel can read both.
bool can_share_kernel(const Target& first, const Target& second);

// Enqueues one kernel, which appends the fingerprints. Its first argument is `launch`.
void launch_fingerprints(std::span<const Target> targets, const Launch& launch, int multiprocessors,
                         cudaStream_t stream);

// The same for one shard.
void launch_placed(const View& view, const Placement& placement, Counter ticket,
                   const Launch& launch, int multiprocessors, cudaStream_t stream);

// Gives other targets to the node that a captured launch_fingerprints made.
void retarget(cudaGraphNode_t node, std::span<const Target> targets, const Launch& launch,
              int multiprocessors);

// Enqueues the copy of the values. It goes before the fingerprint, whose commit covers both.
void launch_copy(const View& view, const Launch& launch, int multiprocessors, cudaStream_t stream);

// Enqueues what makes room for `count` more entries. Those must be zero by then.
void launch_release(const Ring& ring, std::uint32_t count, cudaStream_t stream);

}  // namespace gradaudit::cuda
