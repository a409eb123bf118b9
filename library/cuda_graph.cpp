#include "library/cuda_graph.h"

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>

namespace gradaudit {
namespace {

void wait(c10::cuda::CUDAStream waiter, c10::cuda::CUDAStream awaited) {
  at::cuda::CUDAEvent event;
  event.record(awaited);
  event.block(waiter);
}

struct Graphed {
  std::function<void()> function;
  int warm_ups_left;
  std::function<void()> on_replay;
  // For all warm-ups and the capture: an autograd node from another stream ends a capture.
  c10::cuda::CUDAStream stream;
  std::unique_ptr<at::cuda::CUDAGraph> graph;

  void warm_up() const {
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(stream.device_index());
    wait(stream, current);
    {
      const c10::cuda::CUDAStreamGuard on_side(stream);
      function();
    }
    wait(current, stream);
  }

  void capture() {
    c10::cuda::device_synchronize();
    const c10::cuda::CUDAStreamGuard on_side(stream);
    auto recording = std::make_unique<at::cuda::CUDAGraph>();
    recording->capture_begin();
    std::exception_ptr first_error;  // Ending a broken capture throws too, and says less.
    for (const auto& part : {function, std::function<void()>([&] { recording->capture_end(); })}) {
      try {
        part();
      } catch (...) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
    // capture_begin zeroed the generator's offset here, which must not land after a replay's.
    stream.synchronize();
    graph = std::move(recording);
  }

  void call() {
    if (warm_ups_left > 0) {
      --warm_ups_left;
      warm_up();
      return;
    }
    if (!graph) capture();
    on_replay();
    graph->replay();
  }
};

}  // namespace

bool can_capture() {
  return true;
}

std::function<void()> graphed(std::function<void()> function, int warmup, int device,
                              std::function<void()> on_replay) {
  const auto stream = c10::cuda::getStreamFromPool(false, static_cast<c10::DeviceIndex>(device));
  return [state = std::make_shared<Graphed>(Graphed{
              std::move(function), warmup, std::move(on_replay), stream})] { state->call(); };
}

}  // namespace gradaudit
