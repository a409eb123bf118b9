// How a launch's blocks get their entries of the ring.
//
// Block 0 reads no tensor. It claims the entries while the others read, and they add their sums
// straight to those entries, so no block waits for another to finish. They do wait for the claim,
// which relies on blocks being started in order, as CUB's scans do.
#pragma once

#include "src/cuda/atomics.cuh"
#include "src/cuda/ring.h"

namespace gradaudit::cuda {

inline constexpr std::uint32_t kNoRoom = ~std::uint32_t{0};

// Once every block has called this or ended, the kernel behind a loosened edge may start; see
// launcher.h. So a block calls it only when it will read no more of the program's memory.
__device__ __forceinline__ void end_reading() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Where the entry of the launch's `number`th tensor lies, or kNoRoom.
__device__ __forceinline__ std::uint32_t place_of(const Ring& ring, Counter claim, int number) {
  const auto cursor = bits_as<Cursor>(claim);
  const std::uint32_t position = cursor.next + number;
  if (position >= cursor.limit) return kNoRoom;
  return position < ring.capacity ? position : position - ring.capacity;
}

// For the first warp of block 0. `ticket_of` and `blocks_of` take a tensor's number.
template <typename TicketOf, typename BlocksOf>
__device__ __forceinline__ void open_entries(const Launch& launch, int count, TicketOf ticket_of,
                                             BlocksOf blocks_of) {
  const Ring& ring = launch.ring;
  Scratch& scratch = *launch.scratch;
  Counter claim = 0;
  Counter launches = 0;
  if (threadIdx.x == 0) {
    launches = scratch.launches + 1;
    const Cursor step{0, static_cast<std::uint32_t>(count)};
    claim = atomicAdd(reinterpret_cast<Counter*>(&ring.header->cursor), bits_as<Counter>(step));
    if (gridDim.x > 1) *static_cast<volatile Counter*>(&scratch.claim) = claim;
    scratch.launches = launches;
  }
  claim = __shfl_sync(~0U, claim, 0);
  launches = __shfl_sync(~0U, launches, 0);
  if (launch.unless == nullptr) end_reading();
#pragma unroll 1
  for (auto number = static_cast<int>(threadIdx.x); number < count; number += 32) {
    const std::uint32_t place = place_of(ring, claim, number);
    if (place == kNoRoom) {
      add_global(ring.header->lost, 1);
      continue;
    }
    RingEntry& entry = ring.entries[place];
    entry.ticket = ticket_of(number);
    entry.launch = launches;
    if (launch.slots > 0) {
      entry.slot = scratch.slot;
      entry.kept = scratch.kept;
    }
    if (launch.unless != nullptr && *launch.unless != 0) entry.skipped = 1;
    add_after_writes(ring.commits[place], Ring::kWhole - blocks_of(number));
  }
}

// Zero until block 0 has claimed the entries.
__device__ __forceinline__ Counter peek_at_claim(const Launch& launch) {
  return *static_cast<const volatile Counter*>(&launch.scratch->claim);
}

// For one thread of each block that reads, once it has seen the claim. The last clears it.
__device__ __forceinline__ void acknowledge_claim(const Launch& launch) {
  const unsigned last = gridDim.x - 2;
  if (atomicInc(&launch.scratch->readers, last) == last) launch.scratch->claim = 0;
}

// For one thread of each block that reads, after a barrier behind all its additions.
__device__ __forceinline__ void commit(const Ring& ring, std::uint32_t place) {
  add_after_writes(ring.commits[place], 1);
}

}  // namespace gradaudit::cuda
