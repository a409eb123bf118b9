#include "src/log.h"

#include <algorithm>
#include <utility>

#include "src/cpu/placed.h"

namespace gradaudit {

Log::Log(LogLimits limits, cpu::ParallelFor parallel_for)
    : limits_(limits), parallel_for_(std::move(parallel_for)) {}

Label Log::label(const ProbeCall& call) {
  const Origin& origin = call.origin;
  Counts* counts = &eager_;
  if (origin.in_graph()) {
    const auto [found, added] = graphs_.try_emplace({origin.capture, origin.tape});
    counts = &found->second;
    if (added) counts->graph = static_cast<int>(graphs_.size());
    if (counts->replay != origin.replay) *counts = {counts->graph, origin.replay, 0, {}};
  }
  const View& view = call.view;
  return {.site = call.site,
          .dtype = view.dtype,
          .shape = Shape(view.shape.begin(), view.shape.end()),
          .device = call.device,
          .requires_grad = call.requires_grad,
          .graph = counts->graph,
          .replay = counts->replay,
          .order = call.placement ? counts->order : counts->order++,
          .invocation = call.placement ? 0 : counts->invocations[call.site.name]++,
          .placement = call.placement};
}

void Log::append(const ProbeCall& call) {
  if (call.device != kHost) {
    append_on_device(call);
    return;
  }
  if (call.unless != nullptr && *call.unless != 0) return;
  Record record;
  record.fingerprint = call.placement ? cpu::fingerprint(call.view, *call.placement, parallel_for_)
                                      : cpu::fingerprint(call.view, parallel_for_);
  const std::scoped_lock lock(guard_);
  const std::tuple key{record.fingerprint.hash, call.view.dtype, element_count(call.view.shape)};
  if (call.is_anchor) record.values = anchors_[key].lock();
  if (call.keep_values && !record.values) {
    record.values = std::make_shared<std::vector<std::byte>>(cpu::copy_values(call.view));
    if (call.is_anchor) anchors_[key] = record.values;
  }
  static_cast<Label&>(record) = label(call);
  unread_.emplace_back(Position{.ticket = ++tickets_}, std::move(record));
}

void Log::append_on_device(const ProbeCall& call) {
  const View& view = call.view;
  const std::scoped_lock lock(guard_);
  auto log = devices_.find(call.device);
  if (log == devices_.end()) {
    auto opened = cuda::open_log(call.device, limits_.records, limits_.values_on_host);
    log = devices_.emplace(call.device, std::move(opened)).first;
  }
  cuda::Request request{.site = &call.site,
                        .ticket = ++tickets_,
                        .stream = call.stream,
                        .unless = call.unless,
                        .lends_values = call.is_anchor,
                        .may_wait = call.may_wait,
                        .placement = call.placement.get()};
  if (call.keep_values) {
    const std::size_t bytes = element_count(view.shape) * info(view.dtype).size;
    const std::size_t fitting = limits_.value_bytes / std::max<std::size_t>(bytes, 1);
    request.value_slots = std::min(std::max(fitting, limits_.value_replays), limits_.records);
  }
  Pending& pending = pending_[log->second->append(view, request)];
  pending.labels.emplace_back(request.ticket, label(call));
  pending.captured = call.origin.capture != 0;
}

void Log::flush() {
  const std::scoped_lock lock(guard_);
  for (const auto& [device, log] : devices_) log->flush();
}

void Log::place(const std::vector<cuda::Entry>& entries, std::vector<Placed>& placed) {
  std::uint64_t last_eager = 0;
  std::map<std::pair<int, int>, Position> replays;
  placed.reserve(placed.size() + 2 * entries.size());
  for (const cuda::Entry& entry : entries) {
    const auto pending = pending_.find(entry.ticket);
    auto& [labels, captured] = pending->second;
    for (auto& [ticket, label] : labels) {
      Record record{captured ? Label(label) : std::move(label), entry.fingerprint, entry.values,
                    entry.lent};
      Position place{.ticket = ticket};
      if (captured) {
        record.replay = static_cast<int>(entry.launch);
        const Position start{last_eager, placed.size() + 1};
        place = replays.try_emplace({record.graph, record.replay}, start).first->second;
        place.order = record.order;
      } else {
        last_eager = std::max(last_eager, place.ticket);
      }
      if (!entry.skipped) placed.emplace_back(place, std::move(record));
    }
    if (!captured) pending_.erase(pending);
  }
}

Log::Cut Log::make_cut(const StreamOf& stream_of) {
  Cut cut;
  for (const auto& [device, log] : devices_) cut.marks[device] = log->mark(stream_of(device));
  cut.placed = std::exchange(unread_, {});
  if (std::exchange(eager_.order, 0) > 0) {
    // The names that were just used will likely come again, so they keep their nodes.
    std::erase_if(eager_.invocations, [](const auto& entry) { return entry.second == 0; });
    for (auto& [name, count] : eager_.invocations) count = 0;
  }
  return cut;
}

Reading Log::take(Cut cut, const StreamOf& stream_of) {
  Reading reading;
  std::vector<Placed>& placed = cut.placed;
  for (const auto& [device, mark] : cut.marks) {
    const auto stream = stream_of ? std::optional(stream_of(device)) : std::nullopt;
    const cuda::Entries taken = devices_.at(device)->take(mark, stream);
    reading.lost += mark.lost;
    reading.lost_values += taken.lost_values;
    place(taken.entries, placed);
  }
  if (!std::ranges::is_sorted(placed, {}, &Placed::first)) {
    std::ranges::sort(placed, {}, &Placed::first);
  }
  reading.records.reserve(placed.size());
  for (Placed& one : placed) reading.records.push_back(std::move(one.second));
  return reading;
}

Reading Log::read(const StreamOf& stream_of) {
  const std::scoped_lock lock(guard_);
  return take(make_cut(stream_of), stream_of);
}

bool Log::cut(const StreamOf& stream_of) {
  const std::scoped_lock lock(guard_);
  // Room for another step, even if that is twice as large.
  return std::ranges::all_of(cuts_.emplace_back(make_cut(stream_of)).marks, [this](auto& entry) {
    return 3 * entry.second.unread <= limits_.records;
  });
}

Reading Log::collect() {
  const std::scoped_lock lock(guard_);
  Cut oldest = std::move(cuts_.at(0));
  cuts_.pop_front();
  return take(std::move(oldest), nullptr);
}

}  // namespace gradaudit
