#include "checks/accumulation/window.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

#include "checks/accumulation/reduction.h"
#include "checks/compare/steps.h"

namespace gradaudit {
namespace {

// The rounding of sketches themselves, as a share of their norm.
constexpr double kSketchRounding = 2e-6;

// Whether `.grad` was `factor` times `before` (if any) plus `times` the contribution.
bool is_sum(const MicroBatch& batch, const Record* before, double factor, double times,
            double eps) {
  Sketch rest = batch.sum->fingerprint.whole_sketch();
  const Sketch added = batch.contribution->fingerprint.whole_sketch();
  const Sketch held = before != nullptr ? before->fingerprint.whole_sketch() : Sketch{};
  for (int i = 0; i < kBuckets; ++i) rest[i] -= factor * held[i] + times * added[i];
  const double size = times * batch.contribution->fingerprint.norm +
                      (before != nullptr ? before->fingerprint.norm : 0);
  return l2_norm(rest) <= std::max(kSketchRounding, eps) * size;
}

Link link_of(const MicroBatch& batch, const Record* before) {
  const double eps = info(batch.sum->dtype).eps;
  if (is_sum(batch, before, 1, 1, eps)) return Link::Adds;
  if (is_sum(batch, nullptr, 0, 2, eps)) return Link::Doubles;
  if (before == nullptr) return Link::CarriesOver;
  return is_sum(batch, nullptr, 0, 1, eps) ? Link::Replaces : Link::Other;
}

// The latest call of the module that a step calls first, by the hashes of its tensors.
struct Pass {
  std::uint64_t inputs = 0;
  std::uint64_t outputs = 0;

  // The same data gives another result, so the weights have changed since.
  [[nodiscard]] bool retakes(const Pass& earlier) const {
    return inputs == earlier.inputs && outputs != earlier.outputs;
  }
};

class PassLog {
 public:
  void note(const Record& record) {
    if (!is_forward(record.site.kind)) return;
    if (module_.empty()) module_ = base_name(record.site);
    if (base_name(record.site) != module_) return;
    const bool is_input = record.site.kind == Kind::Input;
    if (is_input && latest.outputs != 0) latest = {};
    (is_input ? latest.inputs : latest.outputs) += record.fingerprint.hash;
  }

  Pass latest;

 private:
  std::string_view module_;
};

struct Open {
  Window window;
  std::size_t order = 0;
  const Record* contribution = nullptr;  // Not yet added.
  Pass first_pass;
  bool survives = false;
  std::size_t sums = 0;  // Its accumulated_grad records in this step so far.
};

void add_micro_batch(Open& open, const Record& sum, int updates, const Pass& pass,
                     const ReducedSums& reduced) {
  std::vector<MicroBatch>& batches = open.window.batches;
  MicroBatch batch{std::exchange(open.contribution, nullptr), &sum};
  batch.link = link_of(batch, batches.empty() ? nullptr : batches.back().sum);
  if (batch.link != Link::Adds && !batches.empty()) {
    const std::optional<Record> mean = reduced.mean(sum.site.name, open.sums - 1);
    if (mean && adds_to(batch, *mean, 1, info(sum.dtype).eps)) batch.link = Link::Adds;
  }
  // What another optimizer's backward left here, as in a GAN, is rightly thrown away. So is a
  // gradient that has moved the weights, as in sharpness-aware minimisation.
  const bool is_retaken = pass.inputs != 0 && pass.retakes(open.first_pass);
  if (batch.link == Link::Replaces && (updates != open.window.turn || is_retaken)) {
    batches.clear();
    batch.link = Link::Adds;
  }
  if (batches.empty()) open.first_pass = pass;
  open.window.turn = updates;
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
    open.window = {.number = open.window.number + 1};
  };
  const ReducedSums reduced(trace, step);
  int updates = 0;
  PassLog passes;
  for (const Record& record : step.records) {
    passes.note(record);
    if (!is_parameter_gradient(record.site.kind)) continue;
    Open& open = opens[record.site.name];
    if (record.site.kind == Kind::ParamGrad) {
      open.contribution = &record;
    } else if (record.site.kind == Kind::AccumulatedGrad && open.contribution != nullptr) {
      if (open.window.batches.empty()) open.order = &record - step.records.data();
      add_micro_batch(open, record, updates, passes.latest, reduced);
    } else if (record.site.kind == Kind::FinalGrad) {
      ++updates;
      open.window.final = &record;
      open.window.is_cleared = record.fingerprint.is_zero();
      close(record.site.name, open);
    } else if (record.site.kind == Kind::SurvivingGrad) {
      open.survives = true;
      if (!trace.facts.optimized.contains(record.site.name)) open.window.final = &record;
    }
    open.sums += record.site.kind == Kind::AccumulatedGrad ? 1 : 0;
  }
  // What gathers after a parameter's update, or without one, reaches no optimizer in this step.
  const std::set<std::string>& optimized = trace.facts.optimized;
  const std::set<std::string_view> moved = moved_in(trace, step);
  for (auto& [name, open] : opens) {
    if (open.window.number > 0) continue;
    open.window.is_cleared = step.update &&
                             step.update->without_gradient.contains(std::string(name)) &&
                             !open.survives && (updates == 0 || open.window.turn < updates);
    const bool is_trained_by_hand =
        !optimized.contains(std::string(name)) && (optimized.empty() || moved.contains(name));
    if (open.window.is_cleared || is_trained_by_hand) close(name, open);
  }
  std::ranges::sort(found, {}, &std::pair<std::size_t, Window>::first);
  std::vector<Window> windows;
  windows.reserve(found.size());
  for (auto& [order, window] : found) windows.push_back(std::move(window));
  return windows;
}

std::vector<Window> without(const std::set<std::string>& names, std::vector<Window> windows) {
  std::erase_if(windows, [&names](const Window& window) { return names.contains(window.name); });
  return windows;
}

const Window* counterpart(const Window& window, const std::vector<Window>& others) {
  const auto found = std::ranges::find_if(others, [&window](const Window& other) {
    return other.name == window.name && other.number == window.number;
  });
  return found == others.end() ? nullptr : &*found;
}

Sketch held_before(const MicroBatch& batch) {
  Sketch held = batch.sum->fingerprint.whole_sketch();
  std::ranges::transform(held, batch.contribution->fingerprint.whole_sketch(), held.begin(),
                         std::minus<>());
  return held;
}

bool adds_to(const MicroBatch& batch, const Record& before, double factor, double eps) {
  return is_sum(batch, &before, factor, 1, eps);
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
