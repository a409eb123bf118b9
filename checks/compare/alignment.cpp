#include "checks/compare/alignment.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <tuple>
#include <unordered_map>
#include <utility>

namespace gradaudit {
namespace {

using Records = std::vector<const Record*>;

// 0 for equal records, and at most 3, so that no one pair outweighs many.
double unlikeness(const Record& one, const Record& other) {
  if (one.shape != other.shape) return 3;
  if (one.fingerprint.hash == other.fingerprint.hash) return 0;
  return std::fmin(distance(one.fingerprint, other.fingerprint).relative(), 2) + 1e-12;
}

// Finds the records that may be like a given one, where there are too many to try each. Like ones
// lie close on any line that their sketches are projected on.
class Neighbours {
 public:
  explicit Neighbours(const Records& records) {
    for (std::size_t i = 0; i < records.size(); ++i) sorted_.emplace_back(place_of(*records[i]), i);
    std::ranges::sort(sorted_);
  }

  // Their indices. Among equal records, those around `expected`.
  [[nodiscard]] std::vector<std::size_t> of(const Record& record, std::size_t expected) const {
    const auto middle = std::ranges::lower_bound(sorted_, std::pair(place_of(record), expected));
    const auto first = middle - std::min(kEachWay, middle - sorted_.begin());
    const auto last = middle + std::min(kEachWay, sorted_.end() - middle);
    std::vector<std::size_t> indices;
    for (auto one = first; one != last; ++one) indices.push_back(one->second);
    return indices;
  }

 private:
  static constexpr std::ptrdiff_t kEachWay = 64;

  static double place_of(const Record& record) {
    const Sketch& sketch = *record.fingerprint.sketch;
    const double place = std::reduce(sketch.begin(), sketch.end());
    return std::isfinite(place) ? place : 0;
  }

  std::vector<std::pair<double, std::size_t>> sorted_;
};

// Each takes the earliest that is about as like it as any, or else the next.
std::vector<std::size_t> embed_greedily(const Records& few, const Records& many) {
  constexpr double kUnrelated = 0.25;
  const Neighbours neighbours(many);
  std::vector<std::size_t> partners;
  for (std::size_t i = 0, next = 0; i < few.size(); next = partners[i++] + 1) {
    std::vector<std::pair<std::size_t, double>> options{{next, unlikeness(*few[i], *many[next])}};
    for (const std::size_t j : neighbours.of(*few[i], next)) {
      if (j > next && many.size() - j >= few.size() - i)
        options.emplace_back(j, unlikeness(*few[i], *many[j]));
    }
    const double least = std::ranges::min(options | std::views::values);
    std::erase_if(options, [least](const auto& option) { return option.second > 2 * least; });
    // One that is wrong may have a right recompute far ahead.
    const bool resumes =
        i + 1 < few.size() && unlikeness(*few[i + 1], *many[next + 1]) <= 2 * least;
    partners.push_back(least < kUnrelated && !resumes ? std::ranges::min(options).first : next);
  }
  return partners;
}

// For each of `few`, the index of its partner in `many`: rising, with the least total unlikeness.
std::vector<std::size_t> embed(const Records& few, const Records& many) {
  constexpr std::size_t kMostPairsTried = 1 << 14;
  const std::size_t slack = many.size() - few.size();
  if (few.size() * slack > kMostPairsTried) return embed_greedily(few, many);
  // cost[i][s]: the best for few[i...], having skipped s of `many`.
  std::vector cost(few.size() + 1, std::vector<double>(slack + 1));
  for (std::size_t i = few.size(); i-- > 0;) {
    for (std::size_t skipped = slack + 1; skipped-- > 0;) {
      const double take = unlikeness(*few[i], *many[i + skipped]) + cost[i + 1][skipped];
      cost[i][skipped] = skipped < slack ? std::min(take, cost[i][skipped + 1]) : take;
    }
  }
  std::vector<std::size_t> partners;
  std::size_t skipped = 0;
  for (std::size_t i = 0; i < few.size(); ++i) {
    while (skipped < slack &&
           unlikeness(*few[i], *many[i + skipped]) + cost[i + 1][skipped] > cost[i][skipped]) {
      ++skipped;
    }
    partners.push_back(i + skipped);
  }
  return partners;
}

struct Group {
  Records reference;
  Records candidate;
};

// The nearest two are paired first, and those without a neighbour in their order.
void pair_in_any_order(const Group& group, std::vector<Pair>& pairs) {
  std::vector<std::tuple<double, std::size_t, std::size_t>> options;
  const Neighbours neighbours(group.candidate);
  for (std::size_t i = 0; i < group.reference.size(); ++i) {
    for (const std::size_t j : neighbours.of(*group.reference[i], i)) {
      options.emplace_back(unlikeness(*group.reference[i], *group.candidate[j]), i, j);
    }
  }
  std::ranges::sort(options);
  Group left = group;
  for (const auto& [cost, i, j] : options) {
    if (left.reference[i] == nullptr || left.candidate[j] == nullptr) continue;
    pairs.push_back(
        {std::exchange(left.reference[i], nullptr), std::exchange(left.candidate[j], nullptr)});
  }
  for (Records* side : {&left.reference, &left.candidate}) std::erase(*side, nullptr);
  for (std::size_t i = 0; i < std::min(left.reference.size(), left.candidate.size()); ++i)
    pairs.push_back({left.reference[i], left.candidate[i]});
}

bool is_in_order(const Group& group) {
  constexpr double kRounding = 1e-5;
  const auto alike = [](const Record* one, const Record* other) {
    return unlikeness(*one, *other) < kRounding;
  };
  return std::ranges::equal(group.reference, group.candidate, alike);
}

// make_graphed_callables shows a parameter's gradient twice: each call's share inside its graph,
// and their sum outside, which is what eager shows.
void drop_partial_sums(Group& group) {
  const auto in_graph = [](const Record* record) { return record->graph != 0; };
  const auto outside =
      std::ssize(group.candidate) - std::ranges::count_if(group.candidate, in_graph);
  if (outside > 0 && outside == std::ssize(group.reference))
    std::erase_if(group.candidate, in_graph);
}

void pair_up(const Group& group, bool reordered, std::vector<Pair>& pairs) {
  const Records& reference = group.reference;
  const Records& candidate = group.candidate;
  if (reordered && !is_in_order(group)) {
    pair_in_any_order(group, pairs);
  } else if (reference.size() == candidate.size()) {
    for (std::size_t i = 0; i < reference.size(); ++i)
      pairs.push_back({reference[i], candidate[i]});
  } else if (reference.size() < candidate.size()) {
    const std::vector<std::size_t> partners = embed(reference, candidate);
    for (std::size_t i = 0; i < partners.size(); ++i) {
      pairs.push_back({reference[i], candidate[partners[i]]});
    }
  } else {
    const std::vector<std::size_t> partners = embed(candidate, reference);
    for (std::size_t i = 0; i < partners.size(); ++i) {
      pairs.push_back({reference[partners[i]], candidate[i]});
    }
  }
}

}  // namespace

bool have_same_sites(std::span<const Record> one, std::span<const Record> other) {
  constexpr std::size_t kAhead = 16;  // Names and shapes lie all over the heap.
  if (one.size() != other.size()) return false;
  for (std::size_t i = 0; i < one.size(); ++i) {
    for (const std::span<const Record> records : {one, other}) {
      const Record& later = records[std::min(i + kAhead, one.size() - 1)];
      __builtin_prefetch(later.site.name.data());
      __builtin_prefetch(later.shape.data());
    }
    if (one[i].site != other[i].site) return false;
  }
  return true;
}

Alignment align(std::span<const Record> reference, std::span<const Record> candidate,
                bool reordered) {
  if (!reordered && have_same_sites(reference, candidate)) {
    Alignment alike;
    alike.pairs.reserve(reference.size());
    for (std::size_t i = 0; i < reference.size(); ++i)
      alike.pairs.push_back({&reference[i], &candidate[i]});
    return alike;
  }
  // A bare run has few of the reference's sites, so only the candidate's get a group.
  std::unordered_map<Site, Group, SiteHash> groups;
  groups.reserve(candidate.size());
  for (const Record& record : candidate) groups[record.site].candidate.push_back(&record);
  for (const Record& record : reference) {
    if (const auto group = groups.find(record.site); group != groups.end()) {
      group->second.reference.push_back(&record);
    }
  }

  std::vector<Pair> matched;
  for (auto& [site, group] : groups) {
    if (site.kind == Kind::ParamGrad) drop_partial_sums(group);
    pair_up(group, reordered && is_of_activation(site.kind), matched);
  }
  Records of_reference(reference.size());
  Records of_candidate(candidate.size());
  for (const Pair& pair : matched) {
    of_reference[pair.reference - reference.data()] = pair.candidate;
    of_candidate[pair.candidate - candidate.data()] = pair.reference;
  }

  // A record of the candidate alone goes behind the pair that came before it in the candidate.
  Alignment alignment;
  std::vector<Records> before(reference.size() + 1);
  std::size_t place = 0;
  for (std::size_t i = 0; i < candidate.size(); ++i) {
    if (of_candidate[i] != nullptr) {
      place = of_candidate[i] - reference.data() + 1;
    } else {
      const bool alone = groups[candidate[i].site].reference.empty();
      (alone ? before[place] : alignment.surplus).push_back(&candidate[i]);
    }
  }
  for (std::size_t i = 0; i <= reference.size(); ++i) {
    for (const Record* record : before[i]) alignment.pairs.push_back({nullptr, record});
    if (i == reference.size()) break;
    if (of_reference[i] != nullptr || !groups.contains(reference[i].site)) {
      alignment.pairs.push_back({&reference[i], of_reference[i]});
    } else {
      alignment.surplus.push_back(&reference[i]);
    }
  }
  return alignment;
}

}  // namespace gradaudit
