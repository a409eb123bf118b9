#include "checks/shards/join.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "checks/shards/share.h"

namespace gradaudit {
namespace {

using Records = std::span<const Record>;

Records records_of(const Trace& trace, std::optional<int> step) {
  if (!step) return trace.start;
  const Step* found = trace.find_step(*step);
  return found != nullptr ? Records(found->records) : Records();
}

Placement placement_of(const Record& record) {
  return record.placement ? *record.placement : Placement::of_whole(record.shape);
}

double weight_of(const Record& piece) {
  return piece.placement ? piece.placement->weight : 1;
}

// A site's tensors in one step, each with its pieces on all ranks.
struct Gathered {
  std::vector<std::vector<Piece>> tensors;
  int rank = -1;
  std::size_t seen = 0;  // On that rank.
};

// Empty ones are left out, unless all are.
std::vector<Copies> by_placement(const std::vector<Piece>& pieces) {
  std::map<Placement, std::size_t> known;
  std::vector<Copies> groups;
  for (const Piece& piece : pieces) {
    if (element_count(piece.record->shape) == 0) continue;
    const auto [entry, is_new] = known.try_emplace(placement_of(*piece.record), groups.size());
    (is_new ? groups.emplace_back() : groups[entry->second]).push_back(piece);
  }
  if (groups.empty() && !pieces.empty()) groups.push_back({pieces[0]});
  return groups;
}

bool make_up_a_tensor(const std::vector<Copies>& groups) {
  const Record& first = *groups[0][0].record;
  const Placement usual = placement_of(first);
  std::int64_t elements = 0;
  for (const Copies& copies : groups) {
    const Record& piece = *copies[0].record;
    if (placement_of(piece).whole != usual.whole || piece.dtype != first.dtype) return false;
    elements += element_count(piece.shape);
  }
  return elements / usual.terms == element_count(usual.whole) && elements % usual.terms == 0;
}

class Sum {
 public:
  void add(const Record& piece, double weight) {
    const Fingerprint& part = piece.fingerprint;
    sum_.hash += part.hash;
    sum_.nonfinite_hash += part.nonfinite_hash;
    sum_.mask_hash += part.mask_hash;
    sum_.nans += part.nans;
    sum_.infinities += part.infinities;
    sum_.masked += part.masked;
    sum_.norm = std::hypot(sum_.norm, part.norm);
    sum_.unmasked_norm = std::hypot(sum_.unmasked_norm, part.unmasked_norm);
    sum_.largest = std::max(sum_.largest, weight * part.largest);
    for (int i = 0; i < kBuckets; ++i) sketch_[i] += weight * (*part.sketch)[i];
    if (part.mask_sketch.empty()) return;
    sum_.mask_sketch.resize(kBuckets);
    for (int i = 0; i < kBuckets; ++i) sum_.mask_sketch[i] += weight * part.mask_sketch[i];
  }

  [[nodiscard]] Fingerprint total() const {
    Fingerprint whole = sum_;
    whole.sketch = SharedSketch(sketch_);
    return whole;
  }

 private:
  Fingerprint sum_;
  Sketch sketch_{};
};

// With `swap` in the place of its group's first copy.
Fingerprint sum_of(const std::vector<Copies>& groups, std::pair<std::size_t, std::size_t> swap) {
  Sum sum;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Record& piece = *groups[group][group == swap.first ? swap.second : 0].record;
    sum.add(piece, weight_of(piece));
  }
  return sum.total();
}

bool differ(const Copies& copies) {
  return std::ranges::any_of(copies, [&copies](const Piece& piece) {
    return piece.record->fingerprint.hash != copies[0].record->fingerprint.hash;
  });
}

Fingerprint furthest_sum(const std::vector<Copies>& groups, const Record* expected) {
  Fingerprint usual = sum_of(groups, {});
  if (expected == nullptr || std::ranges::none_of(groups, differ)) return usual;
  const Sketch sums = usual.whole_sketch();
  const Sketch wanted = expected->fingerprint.whole_sketch();
  std::pair<std::size_t, std::size_t> worst;
  double largest = -1;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Record& first = *groups[group][0].record;
    const Sketch without = weighted_sketch(first);
    for (std::size_t copy = 0; copy < groups[group].size(); ++copy) {
      const Record& piece = *groups[group][copy].record;
      Sketch error = weighted_sketch(piece);
      for (int i = 0; i < kBuckets; ++i) error[i] += sums[i] - without[i] - wanted[i];
      const bool has_more_nans = piece.fingerprint.nonfinite() > first.fingerprint.nonfinite();
      const double size = has_more_nans ? INFINITY : l2_norm(error);
      if (size > largest) std::tie(largest, worst) = std::pair(size, std::pair(group, copy));
    }
  }
  return sum_of(groups, worst);
}

// The sum or the mean of the copies, whichever is nearer.
Fingerprint reduced(const std::vector<Copies>& groups, const Record& expected) {
  std::vector<Fingerprint> options;
  for (const bool is_mean : {false, true}) {
    Sum sum;
    for (const Copies& copies : groups) {
      const double weight = is_mean ? 1.0 / static_cast<double>(copies.size()) : 1;
      for (const Piece& piece : copies) sum.add(*piece.record, weight * weight_of(*piece.record));
    }
    options.push_back(sum.total());
  }
  return std::ranges::min(options, {}, [&expected](const Fingerprint& option) {
    return distance(expected.fingerprint, option).error;
  });
}

// The norms of a sum's terms do not give its own. Two sketches err alike, so their ratio does.
void estimate_norm(Fingerprint& sum, const Record* expected) {
  const double known = expected != nullptr ? l2_norm(*expected->fingerprint.sketch) : 0;
  sum.unmasked_norm = l2_norm(*sum.sketch);
  if (known > 0) sum.unmasked_norm *= expected->fingerprint.unmasked_norm / known;
  sum.norm = std::hypot(sum.unmasked_norm, l2_norm(sum.mask_sketch));
}

bool is_partial(const Record& record) {
  return record.placement && record.placement->terms > 1;
}

class StepJoiner {
 public:
  StepJoiner(Trace& joined, std::optional<int> step, const Trace* reference, double least_error)
      : joined_(joined), least_error_(least_error) {
    for (int rank = 0; rank < std::ssize(joined.ranks); ++rank) {
      for (const Record& record : records_of(joined.ranks[rank], step)) {
        if (is_piece(record)) gather({rank, &record});
      }
    }
    if (reference == nullptr) return;
    for (const Record& record : records_of(*reference, step))
      expected_[record.site].push_back(&record);
  }

  std::vector<Record> records() {
    std::vector<Record> records;
    for (const auto& [site, number] : order_) {
      const std::vector<const Record*>& known = expected_[*site];
      const Record* expected = number < known.size() ? known[number] : nullptr;
      const std::vector<Copies> groups = by_placement(sites_.at(*site).tensors[number]);
      if (make_up_a_tensor(groups) &&
          (expected == nullptr || expected->shape == placement_of(*groups[0][0].record).whole)) {
        records.push_back(joined(groups, expected));
      } else {
        joined_.unreadable.emplace(*site, kUnplaced);
      }
    }
    return records;
  }

 private:
  void gather(const Piece& piece) {
    Gathered& site = sites_[piece.record->site];
    if (std::exchange(site.rank, piece.rank) != piece.rank) site.seen = 0;
    if (site.seen == site.tensors.size()) {
      site.tensors.emplace_back();
      order_.emplace_back(&piece.record->site, site.seen);
    }
    site.tensors[site.seen++].push_back(piece);
  }

  // Then its optimizer reduces the gradient itself.
  [[nodiscard]] bool ends_alike(const std::string& name) const {
    const auto state = sites_.find({name, Kind::State});
    return state != sites_.end() &&
           std::ranges::none_of(by_placement(state->second.tensors[0]), differ);
  }

  [[nodiscard]] Record joined(const std::vector<Copies>& groups, const Record* expected) const {
    const Record& first = *groups[0][0].record;
    Record whole{static_cast<const Label&>(first), furthest_sum(groups, expected)};
    whole.shape = placement_of(first).whole;
    Fingerprint& sum = whole.fingerprint;
    if (is_partial(first) || (expected != nullptr && is_partial(*expected)))
      estimate_norm(sum, expected);
    if (expected == nullptr) return whole;
    const Fingerprint& wanted = expected->fingerprint;
    if (is_gradient(first.site.kind) && std::ranges::any_of(groups, differ) &&
        ends_alike(first.site.name)) {
      Fingerprint other = reduced(groups, *expected);
      estimate_norm(other, expected);
      if (distance(wanted, other).error < distance(wanted, sum).error) sum = std::move(other);
    }
    if (least_error_ > 0 && sum.nonfinite_hash == wanted.nonfinite_hash &&
        distance(wanted, sum).relative() <= least_error_) {
      sum = wanted;
    }
    return whole;
  }

  Trace& joined_;
  double least_error_;
  std::unordered_map<Site, Gathered, SiteHash> sites_;
  std::vector<std::pair<const Site*, std::size_t>> order_;
  std::unordered_map<Site, std::vector<const Record*>, SiteHash> expected_;
};

template <typename Set>
void add_all(Set& to, const Set& more) {
  to.insert(more.begin(), more.end());
}

void add_facts(Trace& joined, const Trace& rank) {
  Facts& facts = joined.facts;
  add_all(facts.names, rank.facts.names);
  add_all(facts.optimized, rank.facts.optimized);
  add_all(facts.batch_norms, rank.facts.batch_norms);
  add_all(joined.unreadable, rank.unreadable);
  for (const auto& [root, members] : rank.facts.models) add_all(facts.models[root], members);
  facts.draws |= rank.facts.draws;
  if (!facts.failure) facts.failure = rank.facts.failure;
  if (!facts.open_step) facts.open_step = rank.facts.open_step;
  joined.lost = std::max(joined.lost, rank.lost);
  joined.is_cut_off |= rank.is_cut_off;
}

}  // namespace

Sketch weighted_sketch(const Record& piece) {
  Sketch sketch = piece.fingerprint.whole_sketch();
  for (double& sum : sketch) sum *= weight_of(piece);
  return sketch;
}

Trace join_ranks(std::vector<Trace> shares, const Trace* reference, double least_error) {
  Trace joined{.facts = shares.at(0).facts, .ranks = std::move(shares)};
  // Nothing here looks into a capture.
  joined.facts.replay_steps.clear();
  joined.facts.asked_if_capturing = false;
  for (const Trace& rank : joined.ranks) add_facts(joined, rank);
  joined.start = StepJoiner(joined, std::nullopt, reference, least_error).records();
  for (const Step& step : joined.ranks[0].steps) {
    const auto has_it = [&step](const Trace& rank) { return rank.find_step(step.index); };
    if (!std::ranges::all_of(joined.ranks, has_it)) continue;
    joined.steps.push_back({step.index,
                            StepJoiner(joined, step.index, reference, least_error).records(),
                            step.update});
  }
  return joined;
}

std::vector<Copies> pieces_of(const Trace& joined, const Site& site, std::optional<int> step) {
  std::vector<Piece> pieces;
  for (int rank = 0; rank < std::ssize(joined.ranks); ++rank) {
    const Records records = records_of(joined.ranks[rank], step);
    const auto found = std::ranges::find(records, site, &Record::site);
    if (found != records.end()) pieces.push_back({rank, &*found});
  }
  return by_placement(pieces);
}

}  // namespace gradaudit
