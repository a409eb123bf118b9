#include "src/cuda/batch.h"

#include <algorithm>
#include <array>

#include "src/cuda/runtime.h"

namespace gradaudit::cuda {
namespace {

constexpr const char* kClearing = "clear the probe log";

struct Buffer {
  std::array<std::uint32_t, Batch::kMostEntries> commits;
  std::array<RingEntry, Batch::kMostEntries> entries;
  std::array<double, Batch::kMostEntries * kBuckets> sketches;  // In pieces, as in the ring.
};

std::mutex buffer_guard;

// Never freed: CUDA may be gone by the time the process exits.
Buffer& buffer() {
  static auto* const instance = [] {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(Buffer), cudaHostAllocPortable), "pin memory for probes");
    return static_cast<Buffer*>(memory);
  }();
  return *instance;
}

template <typename T>
void clear(T* first, std::size_t count, cudaStream_t stream) {
  check(cudaMemsetAsync(first, 0, count * sizeof(T), stream), kClearing);
}

}  // namespace

void Batch::prepare() {
  buffer();
}

Batch::Batch(const Ring& ring, std::uint64_t place, std::uint64_t count, cudaStream_t stream)
    : lock_(buffer_guard), entries_(buffer().entries.data(), count) {
  auto& [commits, entries, sketches] = buffer();
  // An entry is claimed by a kernel that is already running, so this waits for no queued work of
  // other streams.
  do {
    copy_and_wait(commits.data(), ring.commits + place, count * sizeof commits[0], stream);
  } while (std::ranges::min(std::span(commits).first(count)) < Ring::kWhole);

  constexpr std::size_t kPieceBytes = Ring::kPiece * sizeof(double);
  constexpr std::size_t kPieces = kBuckets / Ring::kPiece;
  double* first = ring.sketches + bucket_index(ring.capacity, place, 0);
  const std::size_t pitch = ring.capacity * kPieceBytes;
  const std::size_t width = count * kPieceBytes;
  check(cudaMemcpy2DAsync(sketches.data(), width, first, pitch, width, kPieces, cudaMemcpyDefault,
                          stream),
        "read the probe log");
  copy_and_wait(entries.data(), ring.entries + place, count * sizeof entries[0], stream);

  check(cudaMemset2DAsync(first, pitch, 0, width, kPieces, stream), kClearing);
  clear(ring.entries + place, count, stream);
  clear(ring.commits + place, count, stream);
}

Fingerprint Batch::fingerprint(std::size_t number) const {
  const RingEntry& own = entries_[number];
  Sums sums;
  sums.totals = own.totals;
  if (own.totals.counts[Totals::kMasked] > 0) std::ranges::copy(own.mask_sketch, sums.mask_sketch);
  const double* sketches = buffer().sketches.data();
  for (unsigned first = 0; first < kBuckets; first += Ring::kPiece) {
    std::copy_n(sketches + bucket_index(entries_.size(), number, first), Ring::kPiece,
                sums.sketch + first);
  }
  return finish(sums);
}

}  // namespace gradaudit::cuda
