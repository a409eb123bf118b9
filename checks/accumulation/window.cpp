#include "checks/accumulation/window.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

#include "checks/accumulation/reduction.h"

namespace gradaudit {
namespace {

// The rounding of sketches themselves, as a share of their norm.
constexpr double kSketchRounding = 2e-6;

// Whether `sum` is `before` (if any) plus `times` the contribution, up to one rounding.
bool is_sum(const MicroBatch& batch, const Record* before, double times) {
  Sketch rest = batch.sum->fingerprint.whole_sketch();
  const Sketch added = batch.contribution->fingerprint.whole_sketch();
  const Sketch held = before != nullptr ? before->fingerprint.whole_sketch() : Sketch{};
  for (int i = 0; i < kBuckets; ++i) rest[i] -= held[i] + times * added[i];
  const double size = times * batch.contribution->fingerprint.norm +
                      (before != nullptr ? before->fingerprint.norm : 0);
  return l2_norm(rest) <= std::max(kSketchRounding, info(batch.sum->dtype).eps) * size;
}

Link link_of(const MicroBatch& batch, const Record* before) {
  if (is_sum(batch, before, 1)) return Link::Adds;
  if (is_sum(batch, nullptr, 2)) return Link::Doubles;
  if (before == nullptr) return Link::CarriesOver;
  return is_sum(batch, nullptr, 1) ? Link::Replaces : Link::Other;
}

struct Open {
  Window window;
  std::size_t order = 0;
  const Record* contribution = nullptr;  // Not yet added.
  int updates = 0;                       // Of any parameter, as of its last micro-batch.
  bool was_updated = false;
  std::size_t sums = 0;  // Its accumulated_grad records in this step so far.
};

void add_micro_batch(Open& open, const Record& sum, int updates, const ReducedSums& reduced) {
  std::vector<MicroBatch>& batches = open.window.batches;
  MicroBatch batch{std::exchange(open.contribution, nullptr), &sum};
  batch.link = link_of(batch, batches.empty() ? nullptr : batches.back().sum);
  if (batch.link != Link::Adds && !batches.empty()) {
    const std::optional<Record> mean = reduced.mean(sum.site.name, open.sums - 1);
    if (mean && is_sum(batch, &*mean, 1)) batch.link = Link::Adds;
  }
  // What another optimizer's backward left here, as in a GAN, is rightly thrown away.
  if (batch.link == Link::Replaces && updates != open.updates) {
    batches.clear();
    batch.link = Link::Adds;
  }
  open.updates = updates;
  batches.push_back(batch);
}

bool is_finite(const Window& window) {
  return std::ranges::all_of(window.batches, [](const MicroBatch& batch) {
    return batch.contribution->fingerprint.nonfinite() + batch.sum->fingerprint.nonfinite() == 0;
  });
}

}  // namespace

int Window::first_break() const {
  const auto found = std::ranges::find_if(
      batches, [](const MicroBatch& batch) { return batch.link != Link::Adds; });
  return found == batches.end() ? -1 : static_cast<int>(found - batches.begin());
}

std::vector<Window> find_windows(const Trace& trace, const Step& step) {
  std::unordered_map<std::string_view, Open> opens;
  if (const Step* previous = trace.find_step(step.index - 1)) {
    for (const Record& record : previous->records) {
      if (record.site.kind == Kind::SurvivingGrad)
        opens[record.site.name].window.left_over = &record;
    }
  }
  std::vector<std::pair<std::size_t, Window>> found;
  const auto close = [&found](std::string_view name, Open& open) {
    open.window.name = name;
    if (!open.window.batches.empty() && is_finite(open.window))
      found.emplace_back(open.order, open.window);
    open.window = {};
  };
  const ReducedSums reduced(trace, step);
  int updates = 0;
  for (const Record& record : step.records) {
    if (!is_parameter_gradient(record.site.kind)) continue;
    Open& open = opens[record.site.name];
    if (record.site.kind == Kind::ParamGrad) {
      open.contribution = &record;
    } else if (record.site.kind == Kind::AccumulatedGrad && open.contribution != nullptr) {
      if (open.window.batches.empty()) open.order = &record - step.records.data();
      add_micro_batch(open, record, updates, reduced);
    } else if (record.site.kind == Kind::FinalGrad) {
      ++updates;
      open.was_updated = true;
      open.window.final = &record;
      close(record.site.name, open);
    } else if (record.site.kind == Kind::SurvivingGrad &&
               !trace.facts.optimized.contains(record.site.name)) {
      open.window.final = &record;
    }
    open.sums += record.site.kind == Kind::AccumulatedGrad ? 1 : 0;
  }
  // What gathers after a parameter's update, or without one, reaches no optimizer in this step.
  for (auto& [name, open] : opens) {
    if (!open.was_updated && !trace.facts.optimized.contains(std::string(name))) close(name, open);
  }
  std::ranges::sort(found, {}, &std::pair<std::size_t, Window>::first);
  std::vector<Window> windows;
  windows.reserve(found.size());
  for (auto& [order, window] : found) windows.push_back(std::move(window));
  return windows;
}

double rounding_loss(const Window& window) {
  const Fingerprint& sum = window.batches.back().sum->fingerprint;
  Sketch rest = sum.whole_sketch();
  for (const MicroBatch& batch : window.batches) {
    std::ranges::transform(rest, batch.contribution->fingerprint.whole_sketch(), rest.begin(),
                           std::minus<>());
  }
  return Distance{l2_norm(rest), sum.norm}.relative();
}

}  // namespace gradaudit
