// Launches fingerprint kernels, as few as it can. Probes with no other work between them share one,
// and those of the same memory share an entry too.
//
// In a graph, the kernel after a probe needs nothing from it but that it has read its tensor. From
// Hopper on, that edge is loosened to a programmatic one, so the probe's last work overlaps the
// next kernel's start. The probe itself starts only when all before it have ended, so the program's
// own kernels keep their order.
#pragma once

#include <optional>
#include <vector>

#include "src/cuda/ring.h"

namespace gradaudit::cuda {

struct Capture {
  Counter id = 0;  // 0 if the stream is not capturing.
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t last = nullptr;  // What the stream's next node would follow, if that is one node.
};

Capture capture_of(cudaStream_t stream);

// Needs a Scope.
class Launcher {
 public:
  explicit Launcher(int device);

  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

  struct Joined {
    Counter ticket;  // Of the entry that will hold the fingerprint.
    const Scratch* scratch;
  };

  // Adds the target to the last kernel, if nothing has come after that.
  std::optional<Joined> join(const Target& target, cudaStream_t stream, const Capture& capture);

  // Begins a new kernel. In a capture it is added at once; otherwise it waits for `flush`, as do
  // those before it.
  void start(const Target& target, const Launch& launch, cudaStream_t stream,
             const Capture& capture);

  void flush();

 private:
  struct Kernel {
    std::vector<Target> targets;
    Launch launch{};
    cudaStream_t stream = nullptr;
  };

  int multiprocessors_;
  bool loosens_edges_;
  std::vector<Kernel> waiting_;  // Outside a capture, those before the last.
  Kernel last_;                  // Without targets if none can join it.
  Capture capture_;              // Just after that kernel.
};

}  // namespace gradaudit::cuda
