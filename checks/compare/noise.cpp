#include "checks/compare/noise.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "checks/compare/alignment.h"
#include "checks/compare/steps.h"

namespace gradaudit {
namespace {

void raise(Wobble& wobble, const Wobble& other) {
  wobble.error = std::max(wobble.error, other.error);
  wobble.norm = std::max(wobble.norm, other.norm);
}

// The indices of the records that are the same occurrence of one site in two steps.
std::vector<std::pair<std::size_t, std::size_t>> counterparts(const std::vector<Record>& one,
                                                              const std::vector<Record>& other) {
  std::vector<std::pair<std::size_t, std::size_t>> pairs;
  if (have_same_sites(one, other)) {
    for (std::size_t i = 0; i < one.size(); ++i) pairs.emplace_back(i, i);
    return pairs;
  }
  std::unordered_map<Site, std::vector<std::size_t>, SiteHash> waiting;  // The earliest last.
  for (std::size_t i = one.size(); i-- > 0;) waiting[one[i].site].push_back(i);
  for (std::size_t j = 0; j < other.size(); ++j) {
    std::vector<std::size_t>& indices = waiting[other[j].site];
    if (indices.empty()) continue;
    pairs.emplace_back(indices.back(), j);
    indices.pop_back();
  }
  return pairs;
}

}  // namespace

void Noise::measure(std::span<const Record> reference, std::span<const Record> jittered) {
  if (reference.empty()) {
    for (const Record& record : jittered) flickering_.insert(record.site);
    return;
  }
  std::vector<Wobble>& wobbles = own_.try_emplace(reference.data(), reference.size()).first->second;
  for (const Pair& pair : align(reference, jittered).pairs) {
    if (!pair.whole()) {
      flickering_.insert(pair.either().site);
      if (pair.reference != nullptr) wobbles[pair.reference - reference.data()].erratic = true;
      continue;
    }
    const Fingerprint& plain = pair.reference->fingerprint;
    const Fingerprint& moved = pair.candidate->fingerprint;
    Wobble& wobble = wobbles[pair.reference - reference.data()];
    wobble.nonfinite = wobble.nonfinite || moved.nonfinite() > 0;
    wobble.largest = std::max(wobble.largest, moved.largest);
    if (pair.reference->shape != pair.candidate->shape ||
        plain.nonfinite_hash != moved.nonfinite_hash) {
      wobble.erratic = true;
      continue;
    }
    const Distance gap = distance(plain, moved);
    const double unit = gap.scale > 0 ? gap.scale : 1;
    raise(wobble, {gap.error / unit, norm_change(plain, moved) / unit});
  }
}

// One step's few samples miss rare jumps, such as a ReLU that flips, which its neighbours show.
void Noise::spread(const Trace& reference) {
  spread_ = own_;
  for (std::size_t step = 1; step < reference.steps.size(); ++step) {
    const std::vector<Record>& before = reference.steps[step - 1].records;
    const std::vector<Record>& after = reference.steps[step].records;
    if (!own_.contains(before.data()) || !own_.contains(after.data())) continue;
    const std::array own{&own_[before.data()], &own_[after.data()]};
    const std::array spread{&spread_[before.data()], &spread_[after.data()]};
    for (const auto& [i, j] : counterparts(before, after)) {
      const bool same_units =
          (before[i].fingerprint.unmasked_norm > 0) == (after[j].fingerprint.unmasked_norm > 0);
      if (!same_units) continue;
      raise((*spread[1])[j], {(*own[0])[i].error, (*own[0])[i].norm});
      raise((*spread[0])[i], {(*own[1])[j].error, (*own[1])[j].norm});
    }
  }
}

bool Noise::add(const Trace& reference, const Trace& jittered) {
  bool is_whole = true;
  if (!jittered.start.empty()) measure(reference.start, jittered.start);
  for (const Step& step : reference.steps) {
    is_whole = !skip_differently(reference, jittered, step.index);
    if (!is_whole) break;
    if (const Step* other = jittered.find_step(step.index)) measure(step.records, other->records);
  }
  spread(reference);
  return is_whole;
}

const Wobble* Noise::of(const Record* record) const {
  auto found = spread_.upper_bound(record);
  if (found == spread_.begin()) return nullptr;
  const auto& [first, wobbles] = *--found;
  return std::less()(record, first + wobbles.size()) ? &wobbles[record - first] : nullptr;
}

}  // namespace gradaudit
