#include "src/recorders/tracer.h"

#include <algorithm>
#include <utility>

namespace gradaudit {

Tracer::Tracer(Config config, RunPlan plan, std::string shelf)
    : Recorder(plan.limits),
      config_(std::move(config)),
      plan_(std::move(plan)),
      shelf_(std::move(shelf)) {}

bool Tracer::selects(const Site& site) {
  const std::scoped_lock lock(guard_);
  return selected_.get(site, [&] { return select(config_, site).has_value(); });
}

void Tracer::place(const Site& site, std::optional<Placement> placement) {
  const std::scoped_lock lock(guard_);
  if (!placement || !placement->is_valid()) {
    placements_.erase(site);
  } else if (auto& known = placements_[site]; !known || *known != *placement) {
    known = std::make_shared<const Placement>(std::move(*placement));
  }
}

std::shared_ptr<const Placement> Tracer::placement_of(const Site& site) {
  if (!plan_.placing) return nullptr;
  const std::scoped_lock lock(guard_);
  const auto found = placements_.find(site);
  return found == placements_.end() ? nullptr : found->second;
}

bool Tracer::keeps_values_now() const {
  return !plan_.keep.empty() && (!plan_.keep_step || plan_.keep_step == step_);
}

bool Tracer::keeps_anchors_now() const {
  return plan_.anchoring && step_ && *step_ <= plan_.anchoring->last_step;
}

Keep Tracer::wants(const Site& site, const Origin& origin) {
  const std::scoped_lock lock(guard_);
  // A captured probe serves every later step, wherever the capture happens.
  const bool captured = origin.capture != 0;
  if (!captured && !step_) return Keep::Nothing;
  const bool values = (captured || keeps_values_now()) && plan_.keep.contains(site);
  const bool is_anchor =
      plan_.anchoring && (captured || keeps_anchors_now()) && plan_.anchoring->has(site);
  if (values) return Keep::Values;
  return is_anchor ? Keep::Anchor : Keep::Fingerprint;
}

void Tracer::refuse(const Site& site, const std::string& what) {
  const std::scoped_lock lock(guard_);
  trace_.unreadable.emplace(site, what);
}

void Tracer::cut_for(Consumer consume) {
  const bool has_room = cut();
  uncollected_.push_back(std::move(consume));
  // Kept values have room for one step alone.
  if (!has_room || !plan_.keep.empty() || plan_.anchoring) catch_up();
}

void Tracer::catch_up() {
  while (!uncollected_.empty()) {
    const Consumer consume = std::move(uncollected_.front());
    uncollected_.pop_front();
    Reading reading = collect();
    const std::scoped_lock lock(guard_);
    consume(std::move(reading));
  }
}

std::vector<Record> Tracer::kept_of(Reading reading) {
  trace_.lost = std::max(trace_.lost, reading.lost);
  if (keeps_values_now() || keeps_anchors_now()) {
    trace_.lost_values = std::max(trace_.lost_values, reading.lost_values);
  } else {
    for (Record& record : reading.records) {
      record.values.reset();
      record.lent = nullptr;
    }
  }
  return std::move(reading.records);
}

void Tracer::begin_step(std::optional<int> index) {
  cut_for([](const Reading& /*discarded*/) {});
  const std::scoped_lock lock(guard_);
  step_ = index;
  shelve_values();
}

// Not as a step ends, since its anchors have yet to be taken.
void Tracer::shelve_values() {
  if (!plan_.shelves_values || shelf_.empty() || trace_.steps.empty()) return;
  for (std::vector<Record>* records : {&trace_.start, &trace_.steps.back().records}) {
    for (Record& record : *records) shelve(record, shelf_);
  }
}

void Tracer::end_start() {
  cut_for([this](Reading reading) { trace_.start = kept_of(std::move(reading)); });
}

void Tracer::end_step(std::optional<Update> update) {
  if (!step_) throw std::logic_error("no step has begun");
  cut_for([this, index = *step_, update = std::move(update)](Reading reading) {
    trace_.steps.push_back({index, kept_of(std::move(reading)), update});
  });
  const std::scoped_lock lock(guard_);
  step_.reset();
}

std::vector<Record> Tracer::take_anchors(bool of_start) {
  const std::scoped_lock lock(guard_);
  std::vector<Record> anchors;
  if (!plan_.anchoring || (!of_start && trace_.steps.empty())) return anchors;
  const bool is_due = of_start || trace_.steps.back().index <= plan_.anchoring->last_step;
  for (Record& record : of_start ? trace_.start : trace_.steps.back().records) {
    if (is_due && plan_.anchoring->has(record.site)) anchors.push_back(record);
    if (!plan_.keep.contains(record.site)) record.values.reset();
    record.lent = nullptr;
  }
  // With one missing, the others could not be told apart. The run is then repeated with more room.
  if (!std::ranges::all_of(
          anchors, [](const Record& one) { return one.values != nullptr || one.lent != nullptr; }))
    anchors.clear();
  return anchors;
}

void Tracer::set_facts(Facts facts) {
  trace_.facts = std::move(facts);
  for (const Site* site : selected_.sites()) trace_.facts.names.insert(site->name);
}

void Tracer::write(RunWriter& writer, Facts facts) {
  catch_up();
  const std::scoped_lock lock(guard_);
  set_facts(std::move(facts));
  writer.flush(trace_);
}

Trace Tracer::finish(Facts facts) {
  try {
    catch_up();
  } catch (const std::runtime_error&) {
    if (!facts.failure) throw;  // Otherwise the failure took the GPU with it, and is the news.
  }
  const std::scoped_lock lock(guard_);
  shelve_values();
  set_facts(std::move(facts));
  return std::exchange(trace_, {});
}

}  // namespace gradaudit
