#include "src/cuda/device_log.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "src/cuda/ring.h"
#include "src/cuda/runtime.h"

namespace gradaudit::cuda {
namespace {

struct Capture {
  Counter id = 0;
  cudaGraph_t graph = nullptr;
};

Capture capture_of(cudaStream_t stream) {
  if (stream == nullptr) return {};  // The default stream cannot capture.
  Capture capture;
  cudaStreamCaptureStatus status{};
  check(cudaStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph),
        "ask whether a stream is capturing");
  if (status == cudaStreamCaptureStatusInvalidated) {
    throw std::runtime_error("could not add a probe: an earlier call invalidated the capture");
  }
  return status == cudaStreamCaptureStatusActive ? capture : Capture{};
}

void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "read the probe log");
  check(cudaStreamSynchronize(stream), "read the probe log");
}

// Where a probe's values wait to be read.
struct Store {
  std::byte* values;
  std::size_t bytes;  // Of one copy.
  Scratch* scratch;   // Null for an eager probe, whose buffer serves once.
};

class RingLog final : public DeviceLog {
 public:
  RingLog(int device, std::size_t capacity) : device_(device) {
    const Scope scope(device);
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device),
          "count multiprocessors");
    arena_ = std::make_shared<Arena>(device);
    ring_.capacity = capacity;
    ring_.header = static_cast<RingHeader*>(arena_->allocate_zeroed(sizeof(RingHeader)));
    ring_.commits = static_cast<Counter*>(arena_->allocate_zeroed(capacity * sizeof(Counter)));
    ring_.entries = static_cast<RingEntry*>(arena_->allocate(capacity * sizeof(RingEntry)));
  }

  void append(const View& view, const Request& request) override {
    const Scope scope(device_);
    auto* stream = static_cast<cudaStream_t>(request.stream);
    const Capture capture = capture_of(stream);
    const bool captured = capture.id != 0;
    if (captured && captures_.insert(capture.id).second) tie_to_graph(arena_, capture.graph);

    Launch launch{ring_, nullptr, request.ticket, request.unless, nullptr, 0};
    // Eager launches on one stream never overlap. Captured ones may, on forked streams or when
    // graphs replay side by side.
    Scratch*& scratch = captured ? launch.scratch : eager_scratch_[stream];
    if (scratch == nullptr)
      scratch = static_cast<Scratch*>(arena_->allocate_zeroed(sizeof(Scratch)));
    launch.scratch = scratch;
    if (captured) arena_->label(scratch, *request.site);

    if (request.value_slots > 0) {
      const std::size_t bytes = element_count(view.shape) * info(view.dtype).size;
      launch.slots = captured ? request.value_slots : 0;
      launch.values = captured ? allocate(bytes * launch.slots) : borrow(bytes);
      stores_[request.ticket] = {launch.values, bytes, captured ? scratch : nullptr};
      launch_copy(view, launch, multiprocessors_, stream);
    }
    launch_fingerprint(view, launch, multiprocessors_, stream);
  }

  Entries drain(Stream opaque) override {
    const Scope scope(device_);
    auto* stream = static_cast<cudaStream_t>(opaque);
    if (capture_of(stream).id != 0) {
      throw std::runtime_error("probes cannot be read during a capture; read after the replay");
    }
    RingHeader header{};
    copy(&header, ring_.header, sizeof header, stream);
    Entries result;
    result.lost = header.lost - std::exchange(lost_, header.lost);
    result.entries.reserve(header.claimed - released_);
    while (released_ < header.claimed) {
      const Counter place = released_ % ring_.capacity;
      const Counter count = std::min({header.claimed - released_, ring_.capacity - place, kBatch});
      await_commits(place, count, stream);
      batch_.resize(count);
      copy(batch_.data(), ring_.entries + place, count * sizeof(RingEntry), stream);
      for (const RingEntry& entry : batch_) take(entry, stream, result);
      released_ += count;
    }
    if (released_ != header.released) {
      copy(&ring_.header->released, &released_, sizeof released_, stream);
    }
    return result;
  }

 private:
  static constexpr Counter kBatch = 1024;

  std::byte* allocate(std::size_t bytes) {
    return static_cast<std::byte*>(arena_->allocate(std::max<std::size_t>(bytes, 1)));
  }

  // A buffer for one eager probe; `take` gives it back.
  std::byte* borrow(std::size_t bytes) {
    auto spare = spare_buffers_.extract(bytes);
    return spare ? spare.mapped() : allocate(bytes);
  }

  // An entry is claimed by a kernel that is already running, so this waits for no queued work of
  // other streams.
  void await_commits(Counter place, Counter count, cudaStream_t stream) const {
    std::vector<Counter> commits(count);
    do {
      copy(commits.data(), ring_.commits + place, count * sizeof(Counter), stream);
    } while (std::ranges::min(commits) <= released_);
  }

  void take(const RingEntry& entry, cudaStream_t stream, Entries& result) {
    Entry taken{entry.ticket, entry.launch, entry.skipped != 0, finish(entry.sums), std::nullopt};
    if (const auto found = stores_.find(entry.ticket); found != stores_.end()) {
      const Store store = found->second;
      if (entry.slot == kNone) {
        ++result.lost_values;
      } else {
        auto& values = taken.values.emplace(store.bytes);
        copy(values.data(), store.values + entry.slot * store.bytes, store.bytes, stream);
      }
      if (store.scratch != nullptr) {
        copy(&store.scratch->released, &entry.kept, sizeof entry.kept, stream);
      } else {
        spare_buffers_.emplace(store.bytes, store.values);
        stores_.erase(found);
      }
    }
    result.entries.push_back(std::move(taken));
  }

  int device_;
  int multiprocessors_ = 0;
  std::shared_ptr<Arena> arena_;  // Shared with every graph in `captures_`.
  Ring ring_{};
  Counter released_ = 0;
  Counter lost_ = 0;
  std::vector<RingEntry> batch_;
  std::unordered_set<Counter> captures_;
  std::unordered_map<cudaStream_t, Scratch*> eager_scratch_;
  std::unordered_map<Counter, Store> stores_;  // By ticket.
  std::unordered_multimap<std::size_t, std::byte*> spare_buffers_;
};

}  // namespace

int toolkit_version() {
  return CUDART_VERSION;
}

std::uint64_t capture_id(int device, Stream stream) {
  if (stream == nullptr) return 0;
  const Scope scope(device);
  return capture_of(static_cast<cudaStream_t>(stream)).id;
}

std::unique_ptr<DeviceLog> open_log(int device, std::size_t capacity) {
  return std::make_unique<RingLog>(device, capacity);
}

}  // namespace gradaudit::cuda
