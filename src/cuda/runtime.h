// RAII over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "src/cuda/check.h"
#include "src/site.h"

namespace gradaudit::cuda {

// Selects a device, and lets this thread allocate and wait for its own streams while another
// stream is capturing.
class Scope {
 public:
  explicit Scope(int device);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  int device_;
  int previous_device_ = 0;
  cudaStreamCaptureMode previous_mode_ = cudaStreamCaptureModeRelaxed;
};

// Device memory that is freed all at once. Its destructor makes no CUDA call, because it may run
// in a graph's user-object callback or during somebody's capture: `free_retired` frees later.
class Arena {
 public:
  explicit Arena(int device);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Needs a Scope. Zeroed memory is ready when the call returns.
  void* allocate(std::size_t bytes);
  void* allocate_zeroed(std::size_t bytes);
  void* pin(std::size_t bytes);  // On the host, where kernels can reach it.

  // For the arena's own work. It never waits for another stream.
  [[nodiscard]] cudaStream_t stream() const { return holdings_.stream; }

  // Adds a probe that some of this memory serves, for `labels_of`.
  void label(const void* address, const Site& site);

  struct Holdings {
    int device = 0;
    cudaStream_t stream = nullptr;
    std::vector<void*> blocks;
    std::vector<void*> pinned;
    std::size_t bytes = 0;
    std::vector<const void*> labelled;
  };

 private:
  Holdings holdings_;
  std::byte* spare_ = nullptr;  // Zeroed, and not handed out yet.
  std::size_t spare_bytes_ = 0;
};

std::vector<Site> labels_of(const void* address);

// In either direction. It waits for `stream` alone.
void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream);

// Keeps `owned` alive for as long as `graph`, or any executable made from it, exists.
void tie_to_graph(std::shared_ptr<void> owned, cudaGraph_t graph);

}  // namespace gradaudit::cuda
