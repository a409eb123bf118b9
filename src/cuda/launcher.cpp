#include "src/cuda/launcher.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "src/cuda/runtime.h"

namespace gradaudit::cuda {
namespace {

// CUDA 13 gave these calls' newer forms the plain names.
#if CUDART_VERSION >= 13000
constexpr auto get_capture_info = cudaStreamGetCaptureInfo;
constexpr auto get_dependents = cudaGraphNodeGetDependentNodes;
constexpr auto get_dependencies = cudaGraphNodeGetDependencies;
constexpr auto remove_edges = cudaGraphRemoveDependencies;
constexpr auto add_edges = cudaGraphAddDependencies;
#else
constexpr auto get_capture_info = cudaStreamGetCaptureInfo_v3;
constexpr auto get_dependents = cudaGraphNodeGetDependentNodes_v2;
constexpr auto get_dependencies = cudaGraphNodeGetDependencies_v2;
constexpr auto remove_edges = cudaGraphRemoveDependencies_v2;
constexpr auto add_edges = cudaGraphAddDependencies_v2;
#endif

// The blocks of a cooperative kernel must all start together, with nothing in their way.
bool may_start_early(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  cudaKernelNodeAttrValue value{};
  const bool is_kernel =
      cudaGraphNodeGetType(node, &type) == cudaSuccess && type == cudaGraphNodeTypeKernel &&
      cudaGraphKernelNodeGetAttribute(node, cudaKernelNodeAttributeCooperative, &value) ==
          cudaSuccess;
  if (!is_kernel) cudaGetLastError();  // The runtime does not know every node of the driver's.
  return is_kernel && value.cooperative == 0;
}

void loosen_edge(cudaGraph_t graph, cudaGraphNode_t probe) {
  std::size_t count = 0;
  check(get_dependents(probe, nullptr, nullptr, &count), "count a probe's edges");
  if (count != 1) return;
  cudaGraphNode_t next = nullptr;
  cudaGraphEdgeData edge{};
  check(get_dependents(probe, &next, &edge, &count), "read a probe's edge");
  check(get_dependencies(next, nullptr, nullptr, &count), "count a kernel's edges");
  if (count != 1 || edge.type != cudaGraphDependencyTypeDefault || !may_start_early(next)) return;
  if (remove_edges(graph, &probe, &next, &edge, 1) != cudaSuccess) {
    cudaGetLastError();  // A graph that allocates or frees memory keeps all its edges.
    return;
  }
  edge.type = cudaGraphDependencyTypeProgrammatic;
  edge.from_port = cudaGraphKernelNodePortProgrammatic;
  check(add_edges(graph, &probe, &next, &edge, 1), "loosen a probe's edge");
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "ask what a CUDA device has");
  return value;
}

}  // namespace

Capture capture_of(cudaStream_t stream) {
  if (stream == nullptr) return {};  // The default stream cannot capture.
  Capture capture;
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(get_capture_info(stream, &status, &capture.id, &capture.graph, &nodes, &edges, &count),
        "ask whether a stream is capturing");
  if (status == cudaStreamCaptureStatusInvalidated) {
    throw std::runtime_error("could not add a probe: an earlier call invalidated the capture");
  }
  if (status != cudaStreamCaptureStatusActive) return {};
  if (count == 1) capture.last = nodes[0];
  return capture;
}

Launcher::Launcher(int device)
    : multiprocessors_(attribute(cudaDevAttrMultiProcessorCount, device)),
      loosens_edges_(attribute(cudaDevAttrComputeCapabilityMajor, device) >= 9) {}

std::optional<Launcher::Joined> Launcher::join(const Target& target, cudaStream_t stream,
                                               const Capture& capture) {
  auto& [targets, launch, last_stream] = last_;
  const bool follows = capture.id == 0 ? stream == last_stream
                                       : capture.last != nullptr && capture.last == capture_.last;
  const bool is_special = launch.unless != nullptr || launch.values != nullptr;
  if (targets.empty() || capture.id != capture_.id || !follows || is_special) return std::nullopt;

  const auto same = std::ranges::find_if(targets, [&target](const Target& other) {
    return other.layout.data == target.layout.data && other.dtype == target.dtype &&
           other.layout == target.layout;
  });
  if (same != targets.end()) return Joined{same->ticket, launch.scratch};
  if (targets.size() == kMostTargets || !can_share_kernel(targets[0], target)) return std::nullopt;
  targets.push_back(target);
  if (capture.id != 0) retarget(capture.last, targets, launch, multiprocessors_);
  return Joined{target.ticket, launch.scratch};
}

void Launcher::start(const Target& target, const Launch& launch, cudaStream_t stream,
                     const Capture& capture) {
  if (capture_.id == 0 && !last_.targets.empty()) waiting_.push_back(std::move(last_));
  last_ = {};
  if (loosens_edges_ && capture_.last != nullptr && capture.id == capture_.id) {
    loosen_edge(capture.graph, capture_.last);
  }
  capture_ = {};
  if (capture.id != 0) {
    launch_fingerprints({&target, 1}, launch, multiprocessors_, stream);
    capture_ = capture_of(stream);
  }
  last_ = {{target}, launch, stream};
}

void Launcher::flush() {
  const auto launch = [this](const Kernel& kernel) {
    launch_fingerprints(kernel.targets, kernel.launch, multiprocessors_, kernel.stream);
  };
  const Kernel last = capture_.id == 0 ? std::exchange(last_, {}) : Kernel();
  std::ranges::for_each(std::exchange(waiting_, {}), launch);
  if (!last.targets.empty()) launch(last);
}

}  // namespace gradaudit::cuda
