// The kernel that hands entries which the host has read back to the ring.
#include "src/cuda/check.h"
#include "src/cuda/ring.h"

namespace gradaudit::cuda {
namespace {

// Probes on other streams may be claiming entries meanwhile.
__global__ void release_kernel(Ring ring, std::uint32_t count) {
  auto* word = reinterpret_cast<Counter*>(&ring.header->cursor);
  Counter seen = *word;
  Counter expected = 0;
  do {
    expected = seen;
    auto cursor = bits_as<Cursor>(expected);
    cursor.next = min(cursor.next, cursor.limit);  // Claims past the limit were lost.
    cursor.limit += count;
    if (cursor.limit >= 2 * ring.capacity) {
      cursor.limit -= ring.capacity;
      cursor.next -= ring.capacity;
    }
    seen = atomicCAS(word, expected, bits_as<Counter>(cursor));
  } while (seen != expected);
}

}  // namespace

void launch_release(const Ring& ring, std::uint32_t count, cudaStream_t stream) {
  release_kernel<<<1, 1, 0, stream>>>(ring, count);
  check(cudaGetLastError(), "make room in the probe log");
}

}  // namespace gradaudit::cuda
