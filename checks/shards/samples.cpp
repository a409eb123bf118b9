#include "checks/shards/samples.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "src/text.h"

namespace gradaudit {
namespace {

constexpr const char* kOwnPart =
    "give each rank its own part of the batch, by its rank or with a DistributedSampler";

// What ranks were fed at one site. Those that split a model are fed the same, which counts once.
struct Fed {
  std::map<std::uint64_t, std::vector<int>> ranks;  // By what they got.
  std::int64_t elements = 0;
  std::int64_t with_repeats = 0;
  std::int64_t rows = 0;
  double squares = 0;
};

Fed fed_to(const Trace& joined, const Record& like, int index) {
  Fed fed;
  for (int rank = 0; rank < std::ssize(joined.ranks); ++rank) {
    const std::vector<Record>& records = joined.ranks[rank].find_step(index)->records;
    const auto found = std::ranges::find(records, like.site, &Record::site);
    if (found == records.end() || is_floating(found->dtype) != is_floating(like.dtype)) continue;
    std::vector<int>& alike = fed.ranks[found->fingerprint.hash];
    alike.push_back(rank);
    fed.with_repeats += element_count(found->shape);
    if (alike.size() > 1) continue;
    fed.elements += element_count(found->shape);
    fed.rows += found->order;
    fed.squares += found->fingerprint.norm * found->fingerprint.norm;
  }
  return fed;
}

Samples compare(const Fed& whole, const Fed& parts, const Record& first) {
  Samples samples{.are_split = parts.ranks.size() > 1};
  Finding finding{.cause = Cause::DifferentInputs, .site = first.site};
  const double slack = std::max(1e-5, info(first.dtype).eps);
  const auto shared =
      std::ranges::find_if(parts.ranks, [](const auto& entry) { return entry.second.size() > 1; });
  if (parts.elements < whole.elements && parts.with_repeats >= whole.elements) {
    samples.are_repeated = true;
    finding.rank = shared->second[1];
    finding.message = concat("ranks ", shared->second[0], " and ", finding.rank,
                             " read the same samples, so the ranks together see only ", parts.rows,
                             " of the reference's ", whole.rows, " rows");
    finding.fix = kOwnPart;
    finding.evidence["ranks"] = shared->second;
  } else if (parts.elements != whole.elements) {
    // Padding to each batch's longest sample gives other sizes too.
    if (parts.rows == whole.rows) return samples;
    finding.message = concat("the ranks together take ", counted(parts.rows, "row"),
                             " in a step, and the reference ", whole.rows);
    finding.fix = "give both sides the same global batch: divide its size by the number of ranks";
  } else if (std::fabs(whole.squares - parts.squares) > slack * whole.squares) {
    finding.message = "the ranks' samples do not make up the reference's batch";
    finding.fix =
        "draw the whole batch from one seed on every rank, and then take the rank's part of it; "
        "with a DataLoader, turn shuffling off for this audit";
  } else {
    return samples;
  }
  samples.difference = std::move(finding);
  return samples;
}

}  // namespace

Samples compare_samples(const Trace& reference, const Trace& candidate, int step) {
  Samples all;
  for (const Record& first : reference.ranks[0].find_step(step)->records) {
    if (first.site.kind != Kind::Input) continue;
    const Fed parts = fed_to(candidate, first, step);
    if (parts.ranks.empty()) continue;
    all = compare(fed_to(reference, first, step), parts, first);
    break;  // Later ones may be the same for any batch, as positions are.
  }
  if (all.difference) {
    all.difference->step = step;
    all.difference->summary = concat("the runs were fed different inputs in step ", step);
  }
  return all;
}

std::optional<Finding> find_repeated_work(const Trace& candidate) {
  if (candidate.steps.empty()) return std::nullopt;
  std::map<std::uint64_t, int> first_with;
  for (int rank = 0; rank < std::ssize(candidate.ranks); ++rank) {
    std::uint64_t work = 0;
    for (const Step& step : candidate.ranks[rank].steps)
      work += step.records.back().fingerprint.hash;
    const int first = first_with.try_emplace(work, rank).first->second;
    if (work == 0 || first == rank) continue;
    return Finding{.cause = Cause::DifferentInputs,
                   .step = candidate.steps[0].index,
                   .rank = rank,
                   .summary = "two ranks do the same work",
                   .message = concat(
                       "ranks ", first, " and ", rank,
                       " read the same samples, and compute the very same from them in every step"),
                   .fix = kOwnPart,
                   .evidence = {{"ranks", {first, rank}}}};
  }
  return std::nullopt;
}

}  // namespace gradaudit
