#include "checks/noise.h"

#include <algorithm>

#include "checks/alignment.h"

namespace gradaudit {
namespace {

void raise(Wobble& wobble, const Wobble& other) {
  wobble.error = std::max(wobble.error, other.error);
  wobble.norm = std::max(wobble.norm, other.norm);
  wobble.erratic = wobble.erratic || other.erratic;
}

using BySite = std::unordered_map<Site, std::vector<const Record*>, SiteHash>;

BySite by_site(const Step& step) {
  BySite groups;
  for (const Record& record : step.records) groups[record.site].push_back(&record);
  return groups;
}

}  // namespace

void Noise::measure(std::span<const Record> reference, std::span<const Record> jittered) {
  for (const Record& record : reference) own_.try_emplace(&record);
  for (const Pair& pair : align(reference, jittered).pairs) {
    if (!pair.whole()) {
      flickering_.insert(pair.either().site);
      if (pair.reference != nullptr) own_[pair.reference].erratic = true;
      continue;
    }
    const Fingerprint& plain = pair.reference->fingerprint;
    const Fingerprint& moved = pair.candidate->fingerprint;
    if (pair.reference->shape != pair.candidate->shape ||
        plain.nonfinite_hash != moved.nonfinite_hash) {
      own_[pair.reference].erratic = true;
      continue;
    }
    const Distance gap = distance(plain, moved);
    const double unit = gap.scale > 0 ? gap.scale : 1;
    raise(own_[pair.reference], {gap.error / unit, norm_change(plain, moved) / unit});
  }
}

// One step's few samples miss rare jumps, such as a ReLU that flips, which its neighbours show.
void Noise::spread(const Trace& reference) {
  spread_ = own_;
  const auto lend = [this](const Record* from, const Record* to) {
    const auto known = own_.find(from);
    const bool same_units =
        (from->fingerprint.unmasked_norm > 0) == (to->fingerprint.unmasked_norm > 0);
    if (known == own_.end() || !same_units || !own_.contains(to)) return;
    raise(spread_[to], {known->second.error, known->second.norm});
  };
  BySite earlier;
  for (const Step& step : reference.steps) {
    BySite current = by_site(step);
    for (const auto& [site, records] : current) {
      const std::vector<const Record*>& before = earlier[site];
      for (std::size_t i = 0; i < std::min(records.size(), before.size()); ++i) {
        lend(before[i], records[i]);
        lend(records[i], before[i]);
      }
    }
    earlier = std::move(current);
  }
}

void Noise::add(const Trace& reference, const Trace& jittered) {
  if (!jittered.start.empty()) measure(reference.start, jittered.start);
  for (const Step& step : reference.steps) {
    if (const Step* other = jittered.find_step(step.index)) measure(step.records, other->records);
  }
  spread(reference);
}

const Wobble* Noise::of(const Record* record) const {
  const auto found = spread_.find(record);
  return found == spread_.end() ? nullptr : &found->second;
}

}  // namespace gradaudit
