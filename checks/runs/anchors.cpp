#include "checks/runs/anchors.h"

#include <algorithm>
#include <map>
#include <span>

#include "src/store/transport.h"
#include "src/text.h"

namespace gradaudit {
namespace {

std::uint64_t bytes_of(const Record& record) {
  return element_count(record.shape) * info(record.dtype).size;
}

// Equal tensors are kept once, but on a GPU each has a copy until its step ends, so a repeat is not
// free. Zeros may be equal in one run alone.
class Tally {
 public:
  std::uint64_t add(const Record& record) {
    const Fingerprint& seen = record.fingerprint;
    const bool is_new = hashes_.insert(seen.hash).second;
    return is_new || seen.is_zero() ? bytes_of(record) : bytes_of(record) / 4;
  }

 private:
  std::set<std::uint64_t> hashes_;
};

std::uint64_t bytes_of(const std::vector<Record>& records) {
  Tally tally;
  std::uint64_t bytes = 0;
  for (const Record& record : records) bytes += tally.add(record);
  return bytes;
}

// Of the first step.
std::uint64_t bytes_without_probes(const Trace& trace) {
  Tally tally;
  std::uint64_t bytes = bytes_of(trace.start);
  for (const Record& record : trace.steps[0].records) {
    const Site& site = record.site;
    if (site.kind == Kind::State || public_kind(site.kind) == Kind::FinalGrad)
      bytes += tally.add(record);
  }
  return bytes;
}

std::string module_of(const Site& site) {
  const std::string_view name = base_name(site);
  return std::string(is_of_activation(site.kind) ? name : name.substr(0, name.rfind('.')));
}

struct Part {
  std::set<Site> sites;
  std::uint64_t bytes = 0;
  Tally tally;
};

// In the order in which the step first meets each module.
std::vector<Part> modules_of(const Trace& trace) {
  std::vector<Part> parts;
  std::map<std::string, std::size_t> places;
  for (const std::vector<Record>* records : {&trace.steps[0].records, &trace.start}) {
    for (const Record& record : *records) {
      const auto [place, is_new] = places.try_emplace(module_of(record.site), parts.size());
      Part& part = is_new ? parts.emplace_back() : parts[place->second];
      part.sites.insert(record.site);
      part.bytes += part.tally.add(record);
    }
  }
  return parts;
}

}  // namespace

std::vector<Anchoring> plan_windows(const Trace& trace, std::uint64_t bytes) {
  if (trace.steps.empty()) return {};
  std::vector<Anchoring> windows;
  std::uint64_t taken = bytes_of(trace.start);
  for (const Step& step : trace.steps) {
    taken += bytes_of(step.records);
    if (taken > bytes) break;
    windows = {{.last_step = step.index}};
  }
  if (!windows.empty()) return windows;
  // Each window takes a run of the candidate, so one step may have some of the bare run's room.
  if (taken + std::max(bytes_without_probes(trace), bytes / 2) <= 2 * bytes)
    return {{.last_step = trace.steps[0].index}};

  std::vector<Part> joined;
  for (Part& part : modules_of(trace)) {
    if (joined.empty() || joined.back().bytes + part.bytes > bytes) joined.emplace_back();
    joined.back().sites.merge(part.sites);
    joined.back().bytes += part.bytes;
  }
  for (Part& part : joined) windows.push_back({trace.steps[0].index, std::move(part.sites)});
  return windows;
}

Anchoring window_before(const Step& step, const Record& record) {
  constexpr std::ptrdiff_t kRecords = 24;
  std::set<std::string> modules;
  const Record* first = &record - std::min(kRecords, &record - step.records.data());
  for (const Record& near : std::span(first, &record + 1)) modules.insert(module_of(near.site));
  const bool is_of_update = record.site.kind == Kind::State;
  std::set<Site> sites;
  for (const Record& any : step.records) {
    const Site& site = any.site;
    if (!modules.contains(module_of(site)) || (site.kind == Kind::State && !is_of_update)) continue;
    sites.insert(site);
    if (site.kind == Kind::Input) sites.insert({site.name, Kind::InputGrad});
  }
  return {step.index, std::move(sites)};
}

RunPlan with_anchors(RunPlan plan, Role side, Anchoring anchoring) {
  // Ranks run each other's plans, so a set is named for what it holds, and not by a count.
  const RunPlan essence{.role = plan.role,
                        .anchoring = anchoring,
                        .stage = plan.stage,
                        .capturing_steps = plan.capturing_steps,
                        .without_dropout = plan.without_dropout};
  anchoring.set =
      concat(side == Role::Bare ? "bare/" : "probed/", std::hash<std::string>()(pack(essence)));
  plan.anchoring = std::move(anchoring);
  return plan;
}

}  // namespace gradaudit
