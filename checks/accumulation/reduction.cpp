#include "checks/accumulation/reduction.h"

#include <algorithm>

namespace gradaudit {
namespace {

// The sum of the records, over `divisor`. Its norm is only an upper bound.
Record scaled_sum(const std::vector<const Record*>& records, std::size_t divisor) {
  Record sum{static_cast<const Label&>(*records[0])};
  const double share = 1 / static_cast<double>(divisor);
  Sketch total{};
  for (const Record* record : records) {
    const Sketch sketch = record->fingerprint.whole_sketch();
    for (int i = 0; i < kBuckets; ++i) total[i] += share * sketch[i];
    sum.fingerprint.norm += share * record->fingerprint.norm;
  }
  sum.fingerprint.sketch = SharedSketch(total);
  return sum;
}

}  // namespace

ReducedSums::ReducedSums(const Trace& trace, const Step& step) {
  for (std::size_t number = 0; number < trace.ranks.size(); ++number) {
    const Trace& rank = trace.ranks[number];
    const Step* theirs = rank.find_step(step.index);
    if (theirs == nullptr) continue;
    for (const Record& record : theirs->records) {
      const std::string& name = record.site.name;
      if (record.site.kind != Kind::AccumulatedGrad) continue;
      if (rank.facts.leader_of(name) != trace.facts.leader_of(name)) continue;
      sums_.try_emplace(name, trace.ranks.size()).first->second[number].push_back(&record);
    }
  }
}

std::optional<Record> ReducedSums::mean(std::string_view name, std::size_t index) const {
  const auto found = sums_.find(name);
  if (found == sums_.end()) return std::nullopt;
  std::vector<const Record*> records;
  for (const std::vector<const Record*>& of_rank : found->second) {
    if (index < of_rank.size()) records.push_back(of_rank[index]);
  }
  if (records.size() < 2) return std::nullopt;
  return scaled_sum(records, records.size());
}

PooledWindows::PooledWindows(std::vector<Window> own, const Trace& trace, int step)
    : windows_(std::move(own)) {
  std::vector<std::vector<Window>> of_ranks;
  for (const Trace& rank : trace.ranks) {
    if (const Step* theirs = rank.find_step(step)) {
      of_ranks.push_back(find_windows(rank, *theirs));
    }
  }
  for (Window& window : windows_) {
    if (window.final == nullptr || window.final->fingerprint.is_zero()) continue;
    std::vector<const Window*> sharers;
    std::vector<const Record*> last_sums;
    for (const std::vector<Window>& theirs : of_ranks) {
      const Window* same = counterpart(window, theirs);
      if (same == nullptr || same->final == nullptr ||
          same->final->fingerprint.hash != window.final->fingerprint.hash) {
        continue;
      }
      sharers.push_back(same);
      last_sums.push_back(same->batches.back().sum);
    }
    if (sharers.size() < 2) continue;
    ranks_ = std::max(ranks_, static_cast<int>(sharers.size()));

    // The final gradient is a multiple of this sum, so their sketches' ratio is their norms'.
    Record& total = records_.emplace_back(scaled_sum(last_sums, sharers.size()));
    const Fingerprint& final = window.final->fingerprint;
    total.fingerprint.norm =
        final.norm * l2_norm(*total.fingerprint.sketch) / l2_norm(final.whole_sketch());
    window.batches.clear();
    for (const Window* sharer : sharers) {
      for (const MicroBatch& batch : sharer->batches) {
        window.batches.push_back(
            {&records_.emplace_back(scaled_sum({batch.contribution}, sharers.size())), &total});
      }
    }
  }
}

}  // namespace gradaudit
