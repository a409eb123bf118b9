#include "src/cuda/runtime.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "src/cuda/device_log.h"

namespace gradaudit::cuda {
namespace {

constexpr std::size_t kZeroedBlock = std::size_t{1} << 18;
constexpr std::size_t kAlignment = 256;

std::atomic<std::size_t> held_bytes = 0;

struct Ledger {
  std::mutex guard;
  std::vector<Arena::Holdings> holdings;
  std::map<const void*, std::vector<Site>> labels;  // Of arenas that are not retired.
};

// Never destroyed: CUDA's own thread may release a graph while the process exits.
Ledger& ledger() {
  static auto* const instance = new Ledger;
  return *instance;
}

}  // namespace

Scope::Scope(int device) : device_(device) {
  check(cudaGetDevice(&previous_device_), "find the current CUDA device");
  if (device != previous_device_) check(cudaSetDevice(device), "select a CUDA device");
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
}

Scope::~Scope() {
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
  if (device_ != previous_device_) cudaSetDevice(previous_device_);
}

Arena::Arena(int device) {
  holdings_.device = device;
  check(cudaStreamCreateWithFlags(&holdings_.stream, cudaStreamNonBlocking), "create a stream");
}

Arena::~Arena() {
  const std::scoped_lock lock(ledger().guard);
  for (const void* address : holdings_.labelled) ledger().labels.erase(address);
  ledger().holdings.push_back(std::move(holdings_));
}

void* Arena::allocate(std::size_t bytes) {
  void* block = nullptr;
  check(cudaMalloc(&block, bytes), "allocate device memory for probes");
  holdings_.blocks.push_back(block);
  holdings_.bytes += bytes;
  held_bytes += bytes;
  return block;
}

void* Arena::allocate_zeroed(std::size_t bytes) {
  bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (bytes > spare_bytes_) {
    const std::size_t size = std::max(bytes, kZeroedBlock);
    void* block = allocate(size);
    check(cudaMemsetAsync(block, 0, size, holdings_.stream), "clear device memory");
    check(cudaStreamSynchronize(holdings_.stream), "clear device memory");
    spare_ = static_cast<std::byte*>(block);
    spare_bytes_ = size;
  }
  spare_bytes_ -= bytes;
  return std::exchange(spare_, spare_ + bytes);
}

void* Arena::pin(std::size_t bytes) {
  void* block = nullptr;
  check(cudaHostAlloc(&block, bytes, cudaHostAllocMapped), "pin memory for a probe's values");
  return holdings_.pinned.emplace_back(block);
}

void Arena::label(const void* address, const Site& site) {
  const std::scoped_lock lock(ledger().guard);
  ledger().labels[address].push_back(site);
  holdings_.labelled.push_back(address);
}

std::vector<Site> labels_of(const void* address) {
  const std::scoped_lock lock(ledger().guard);
  const auto found = ledger().labels.find(address);
  return found == ledger().labels.end() ? std::vector<Site>() : found->second;
}

void free_retired() {
  std::vector<Arena::Holdings> all;
  {
    const std::scoped_lock lock(ledger().guard);
    all.swap(ledger().holdings);
  }
  for (const Arena::Holdings& holdings : all) {
    const Scope scope(holdings.device);
    // cudaFree waits for kernels that may still write there.
    for (void* block : holdings.blocks) check(cudaFree(block), "free device memory");
    for (void* block : holdings.pinned) check(cudaFreeHost(block), "free pinned memory");
    check(cudaStreamDestroy(holdings.stream), "destroy a stream");
    held_bytes -= holdings.bytes;
  }
}

std::size_t device_bytes() {
  return held_bytes;
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "read the probe log");
  check(cudaStreamSynchronize(stream), "read the probe log");
}

void tie_to_graph(std::shared_ptr<void> owned, cudaGraph_t graph) {
  using Holder = std::shared_ptr<void>;
  auto holder = std::make_unique<Holder>(std::move(owned));
  const cudaHostFn_t destroy = [](void* held) { delete static_cast<Holder*>(held); };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, holder.get(), destroy, 1, cudaUserObjectNoDestructorSync),
        "create a CUDA user object");
  static_cast<void>(holder.release());  // NOLINT(bugprone-unused-return-value): `object` owns it.
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "tie the probe log to a graph");
}

}  // namespace gradaudit::cuda
