#include "src/cuda/device_log.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "src/cuda/batch.h"
#include "src/cuda/launcher.h"
#include "src/cuda/runtime.h"

namespace gradaudit::cuda {
namespace {

// Where a probe's values wait to be read.
struct Store {
  std::byte* values;
  std::size_t bytes;  // Of one copy.
  Scratch* scratch;   // Null for an eager probe, whose buffer serves once.
  bool is_lent;
};

class RingLog final : public DeviceLog {
 public:
  // Needs a Scope.
  RingLog(int device, std::uint32_t capacity, bool values_on_host)
      : device_(device),
        values_on_host_(values_on_host),
        launcher_(device),
        arena_(std::make_shared<Arena>(device)) {
    Batch::prepare();
    ring_.capacity = capacity;
    ring_.entries = static_cast<RingEntry*>(arena_->allocate_zeroed(capacity * sizeof(RingEntry)));
    ring_.sketches = static_cast<double*>(arena_->allocate_zeroed(capacity * sizeof(Sketch)));
    ring_.commits =
        static_cast<std::uint32_t*>(arena_->allocate_zeroed(capacity * sizeof(std::uint32_t)));
    ring_.header = static_cast<RingHeader*>(arena_->allocate_zeroed(sizeof(RingHeader)));
    release(capacity, arena_->stream());
  }

  std::uint64_t append(const View& view, const Request& request) override {
    const Scope scope(device_);
    auto* stream = static_cast<cudaStream_t>(request.stream);
    const Capture capture = capture_of(stream);
    if (request.placement != nullptr) return append_placed(view, request, capture);
    const Target target{scalar_layout(view), view.dtype, request.ticket};
    std::optional<Launcher::Joined> joined;
    if (request.unless == nullptr && request.value_slots == 0) {
      joined = launcher_.join(target, stream, capture);
    }
    if (!joined) {
      const Launch launch = prepare(view, request, capture);
      launcher_.start(target, launch, stream, capture);
      joined = {request.ticket, launch.scratch};
    }
    if (capture.id != 0) arena_->label(joined->scratch, *request.site);
    if (!request.may_wait) launcher_.flush();
    return joined->ticket;
  }

  void flush() override {
    const Scope scope(device_);
    launcher_.flush();
  }

  Mark mark(Stream opaque) override {
    const Scope scope(device_);
    auto* stream = static_cast<cudaStream_t>(opaque);
    if (capture_of(stream).id != 0) {
      throw std::runtime_error("probes cannot be read during a capture; read after the replay");
    }
    RingHeader header{};
    copy_and_wait(&header, ring_.header, sizeof header, stream);
    const Cursor& cursor = header.cursor;
    const std::uint32_t unread =
        std::min(cursor.next, cursor.limit) + ring_.capacity - cursor.limit;
    return {released_ + unread, unread, header.lost - std::exchange(lost_, header.lost)};
  }

  Entries take(const Mark& mark, std::optional<Stream> given) override {
    const Scope scope(device_);
    auto* stream = given ? static_cast<cudaStream_t>(*given) : arena_->stream();
    Entries taken;
    auto& [entries, lost_values] = taken;
    entries.reserve(mark.end - released_);
    while (released_ < mark.end) {
      const std::uint64_t place = released_ % ring_.capacity;
      const std::uint64_t count =
          std::min({mark.end - released_, ring_.capacity - place, Batch::kMostEntries});
      const Batch batch(ring_, place, count, stream);
      for (std::size_t i = 0; i < count; ++i) {
        const RingEntry& entry = batch.entry(i);
        entries.push_back({entry.ticket, entry.launch, entry.skipped != 0, batch.fingerprint(i)});
        if (stores_.contains(entry.ticket)) {
          take_values(entry, stream, entries.back());
          lost_values += entry.slot == kNone ? 1 : 0;
        }
      }
      release(count, stream);
      released_ += count;
    }
    return taken;
  }

 private:
  std::uint64_t append_placed(const View& view, const Request& request, const Capture& capture) {
    launcher_.flush();
    const Launch launch = prepare(view, request, capture);
    launch_placed(view, *request.placement, request.ticket, launch, launcher_.multiprocessors(),
                  static_cast<cudaStream_t>(request.stream));
    if (capture.id != 0) arena_->label(launch.scratch, *request.site);
    return request.ticket;
  }

  // Finds a new kernel its memory, and enqueues the copy of the values if they are wanted.
  Launch prepare(const View& view, const Request& request, const Capture& capture) {
    auto* stream = static_cast<cudaStream_t>(request.stream);
    const bool captured = capture.id != 0;
    if (captured && captures_.insert(capture.id).second) tie_to_graph(arena_, capture.graph);

    Launch launch{.ring = ring_, .unless = request.unless};
    // Eager launches on one stream never overlap. Captured ones may, on forked streams or when
    // graphs replay side by side.
    Scratch*& scratch = captured ? launch.scratch : eager_scratch_[stream];
    if (scratch == nullptr) {
      scratch = static_cast<Scratch*>(arena_->allocate_zeroed(sizeof(Scratch)));
    }
    launch.scratch = scratch;

    if (request.value_slots > 0) {
      const std::size_t bytes = element_count(view.shape) * info(view.dtype).size;
      launch.slots = captured ? request.value_slots : 0;
      launch.values = captured ? allocate(bytes * launch.slots) : borrow(bytes);
      stores_[request.ticket] = {launch.values, bytes, captured ? scratch : nullptr,
                                 request.lends_values};
      launch_copy(view, launch, launcher_.multiprocessors(), stream);
    }
    return launch;
  }

  // It waits, so that the room is there for probes on any stream.
  void release(std::uint32_t count, cudaStream_t stream) const {
    launch_release(ring_, count, stream);
    check(cudaStreamSynchronize(stream), "make room in the probe log");
  }

  std::byte* allocate(std::size_t bytes) {
    bytes = std::max<std::size_t>(bytes, 1);
    return static_cast<std::byte*>(values_on_host_ ? arena_->pin(bytes) : arena_->allocate(bytes));
  }

  // A buffer for one eager probe; `take_values` gives it back.
  std::byte* borrow(std::size_t bytes) {
    auto spare = spare_buffers_.extract(bytes);
    return spare ? spare.mapped() : cut_from_slab(bytes);
  }

  // A run may keep a thousand tensors, and each cudaMalloc and cudaFree waits for the driver.
  std::byte* cut_from_slab(std::size_t bytes) {
    constexpr std::size_t kAlignment = 256;
    constexpr std::size_t kLargestSlab = std::size_t{256} << 20;
    bytes = (bytes / kAlignment + 1) * kAlignment;
    borrowed_bytes_ += bytes;
    if (bytes > slab_.size()) {
      const std::size_t size = std::min(borrowed_bytes_ / 4, kLargestSlab);
      if (4 * bytes > size) return allocate(bytes);
      slab_ = {allocate(size), size};
    }
    return std::exchange(slab_, slab_.subspan(bytes)).data();
  }

  void take_values(const RingEntry& entry, cudaStream_t stream, Entry& into) {
    const Store store = stores_.at(entry.ticket);
    if (entry.slot != kNone && store.is_lent) {
      into.lent = store.values + entry.slot * store.bytes;
    } else if (entry.slot != kNone) {
      auto values = std::make_shared<std::vector<std::byte>>(store.bytes);
      copy_and_wait(values->data(), store.values + entry.slot * store.bytes, store.bytes, stream);
      into.values = std::move(values);
    }
    if (store.scratch != nullptr) {
      copy_and_wait(&store.scratch->released, &entry.kept, sizeof entry.kept, stream);
    } else {
      spare_buffers_.emplace(store.bytes, store.values);
      stores_.erase(entry.ticket);
    }
  }

  int device_;
  bool values_on_host_;
  Launcher launcher_;
  std::shared_ptr<Arena> arena_;  // Shared with every graph in `captures_`.
  Ring ring_{};
  std::uint64_t released_ = 0;
  Counter lost_ = 0;
  std::unordered_set<Counter> captures_;
  std::unordered_map<cudaStream_t, Scratch*> eager_scratch_;
  std::unordered_map<Counter, Store> stores_;  // By ticket.
  std::unordered_multimap<std::size_t, std::byte*> spare_buffers_;
  std::span<std::byte> slab_;  // What is left of the latest.
  std::size_t borrowed_bytes_ = 0;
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

std::unique_ptr<DeviceLog> open_log(int device, std::size_t capacity, bool values_on_host) {
  if (capacity > Ring::kMostEntries)
    throw std::length_error("no GPU has room for such a probe log");
  const Scope scope(device);
  return std::make_unique<RingLog>(device, capacity, values_on_host);
}

}  // namespace gradaudit::cuda
