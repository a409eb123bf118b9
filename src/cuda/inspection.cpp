#include "src/cuda/inspection.h"

#include <cuda.h>
#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <stdexcept>

#include "src/cuda/ring.h"
#include "src/cuda/runtime.h"

namespace gradaudit::cuda {
namespace {

// The runtime describes only the kernels that it launched itself, which torch's and cuBLAS's are
// not, so these come from the driver. Null if it is too old to have one.
template <typename Function>
Function* from_driver(const char* name) {
  constexpr unsigned kInterfaceVersion = 12030;  // The first that names kernels.
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const auto status =
      cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (status != cudaSuccess) cudaGetLastError();
  return reinterpret_cast<Function*>(function);
}

std::string demangled(const char* name) {
  const std::unique_ptr<char, decltype(&std::free)> text(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

void describe_kernel(cudaGraphNode_t handle, GraphNode& node) {
  static auto* const get_parameters =
      from_driver<CUresult(CUgraphNode, CUDA_KERNEL_NODE_PARAMS*)>("cuGraphKernelNodeGetParams");
  static auto* const function_name =
      from_driver<CUresult(const char**, CUfunction)>("cuFuncGetName");
  static auto* const kernel_name = from_driver<CUresult(const char**, CUkernel)>("cuKernelGetName");
  CUDA_KERNEL_NODE_PARAMS launch{};
  if (get_parameters == nullptr || get_parameters(handle, &launch) != CUDA_SUCCESS) return;
  node.grid = {launch.gridDimX, launch.gridDimY, launch.gridDimZ};
  node.block = {launch.blockDimX, launch.blockDimY, launch.blockDimZ};
  node.bytes = launch.sharedMemBytes;

  const char* name = nullptr;
  if (launch.func != nullptr && function_name != nullptr) function_name(&name, launch.func);
  if (name == nullptr && launch.kern != nullptr && kernel_name != nullptr)
    kernel_name(&name, launch.kern);
  if (name == nullptr) return;
  node.name = demangled(name);
  if (node.name.find("gradaudit::cuda::") != std::string::npos &&
      node.name.find("::fingerprint_kernel<") != std::string::npos &&
      launch.kernelParams != nullptr) {
    Launch ours{};
    std::memcpy(&ours, launch.kernelParams[0], sizeof ours);
    node.probes = labels_of(ours.scratch);
  }
}

GraphNode describe(cudaGraphNode_t handle) {
  // In the order of cudaGraphNodeType.
  static const std::vector<std::string> names = {
      "kernel",          "memcpy",       "memset",           "host",           "graph",    "empty",
      "event_wait",      "event_record", "semaphore_signal", "semaphore_wait", "allocate", "free",
      "batch_memory_op", "conditional"};
  cudaGraphNodeType type{};
  GraphNode node{.type = "unknown"};
  if (cudaGraphNodeGetType(handle, &type) != cudaSuccess) {
    cudaGetLastError();  // The runtime does not know every type of the driver's.
    return node;
  }
  if (static_cast<std::size_t>(type) < names.size()) node.type = names[type];
  if (type == cudaGraphNodeTypeKernel) describe_kernel(handle, node);
  if (type == cudaGraphNodeTypeMemcpy) {
    cudaMemcpy3DParms copy{};
    check(cudaGraphMemcpyNodeGetParams(handle, &copy), "read a graph's copy");
    node.bytes = copy.extent.width * copy.extent.height * copy.extent.depth;
  }
  if (type == cudaGraphNodeTypeMemset) {
    cudaMemsetParams fill{};
    check(cudaGraphMemsetNodeGetParams(handle, &fill), "read a graph's memset");
    node.bytes = fill.width * fill.height * fill.elementSize;
  }
  return node;
}

using Handles = std::vector<cudaGraphNode_t>;

std::pair<Handles, Handles> edges_of(cudaGraph_t graph) {
#if CUDART_VERSION >= 13000
  const auto get = cudaGraphGetEdges;
#else
  const auto get = cudaGraphGetEdges_v2;
#endif
  std::size_t count = 0;
  check(get(graph, nullptr, nullptr, nullptr, &count), "count a graph's edges");
  Handles from(count);
  Handles to(count);
  std::vector<cudaGraphEdgeData> data(count);  // Without it, programmatic edges are an error.
  if (count > 0)
    check(get(graph, from.data(), to.data(), data.data(), &count), "read a graph's edges");
  return {from, to};
}

GraphMap map_of(cudaGraph_t graph) {
  std::size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count), "count a graph's nodes");
  Handles handles(count);
  if (count > 0) check(cudaGraphGetNodes(graph, handles.data(), &count), "read a graph's nodes");
  std::map<cudaGraphNode_t, std::size_t> listed;
  for (std::size_t i = 0; i < count; ++i) listed[handles[i]] = i;

  const auto [from, to] = edges_of(graph);
  std::vector<std::vector<std::size_t>> next(count);
  std::vector<int> waiting(count);
  for (std::size_t i = 0; i < from.size(); ++i) {
    next[listed.at(from[i])].push_back(listed.at(to[i]));
    ++waiting[listed.at(to[i])];
  }

  // CUDA promises no order, though it lists nodes as they were captured; keep that where it can be.
  GraphMap map;
  std::vector<int> ids(count);
  std::set<std::size_t> ready;
  for (std::size_t i = 0; i < count; ++i) {
    if (waiting[i] == 0) ready.insert(i);
  }
  while (!ready.empty()) {
    const std::size_t i = ready.extract(ready.begin()).value();
    ids[i] = static_cast<int>(map.nodes.size());
    map.nodes.push_back(describe(handles[i]));
    for (const std::size_t later : next[i]) {
      if (--waiting[later] == 0) ready.insert(later);
    }
  }
  for (std::size_t i = 0; i < from.size(); ++i) {
    map.edges.emplace_back(ids[listed.at(from[i])], ids[listed.at(to[i])]);
  }
  attribute_nodes(map);
  return map;
}

}  // namespace

GraphMap inspect(Graph graph) {
  return map_of(static_cast<cudaGraph_t>(graph));
}

Graph graph_being_captured(Stream stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph),
        "ask whether a stream is capturing");
  return status == cudaStreamCaptureStatusActive ? graph : nullptr;
}

void write_verbose_dump(Graph graph, const std::string& path) {
  check(cudaGraphDebugDotPrint(static_cast<cudaGraph_t>(graph), path.c_str(),
                               cudaGraphDebugDotFlagsVerbose),
        "write CUDA's dump of a graph");
}

}  // namespace gradaudit::cuda
