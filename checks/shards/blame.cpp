#include "checks/shards/blame.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "checks/explain/divergence.h"
#include "checks/shards/join.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// A sketch has 256 numbers, so more factors than these would fit anything.
constexpr std::size_t kMostFactors = 32;

double dot(const Sketch& one, const Sketch& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
}

// The least squares of a sketch as a sum of others, each with a factor.
struct Fit {
  std::vector<double> factors;
  double rest = 0;  // As a share of the sketch.
};

Fit fit(Sketch rest, const std::vector<Sketch>& terms) {
  constexpr int kSweeps = 50;  // The sketches of different shards are nearly orthogonal.
  const double size = l2_norm(rest);
  Fit made{std::vector<double>(terms.size())};
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (std::size_t term = 0; term < terms.size(); ++term) {
      const double squares = dot(terms[term], terms[term]);
      const double change = squares > 0 ? dot(rest, terms[term]) / squares : 0;
      made.factors[term] += change;
      for (int i = 0; i < kBuckets; ++i) rest[i] -= change * terms[term][i];
    }
  }
  made.rest = size > 0 ? l2_norm(rest) / size : INFINITY;
  return made;
}

// What a fit may leave. It must also take most of the error away.
double allowed_rest(const Outcome& outcome) {
  constexpr double kWithoutNoise = 0.05;
  const double rounding = outcome.limit > 0 ? std::max(outcome.limit, 1e-5) : kWithoutNoise;
  if (outcome.drift > 0) return rounding;  // Only its norm is off.
  return std::min(rounding, std::min(outcome.error, 1.0) / 4);
}

// A copy that points another way than the first one of its part. A mere factor is no such thing.
std::optional<std::pair<int, int>> unlike_copies(const std::vector<Copies>& groups,
                                                 const Outcome& outcome) {
  const double least = std::max(outcome.limit / 2, std::min(outcome.error, 1.0) / 8);
  for (const Copies& copies : groups) {
    const Sketch first = weighted_sketch(*copies[0].record);
    for (const Piece& piece : copies) {
      if (piece.record->fingerprint.hash == copies[0].record->fingerprint.hash) continue;
      if (fit(weighted_sketch(*piece.record), {first}).rest > least)
        return std::pair(copies[0].rank, piece.rank);
    }
  }
  return std::nullopt;
}

Finding not_reduced(Finding finding, std::pair<int, int> ranks, const RankLines& lines) {
  finding.cause = Cause::NotReduced;
  finding.rank = ranks.second;
  finding.message =
      concat("ranks ", ranks.first, " and ", ranks.second,
             " hold the same parameter, and each has only its own part of the gradient");
  finding.evidence["ranks"] = {ranks.first, ranks.second};
  finding.source = lines.unused_result;
  if (lines.unused_result) {
    finding.message += "; nothing reads what this collective gives";
    finding.fix = "use the tensor that was reduced: .contiguous() may have made a copy";
  } else {
    finding.fix =
        "reduce it before the update: sum it over the ranks that split the sequence or the heads, "
        "and average it over those that split the batch";
  }
  return finding;
}

std::string with_digits(double factor) {
  constexpr double kNearOne = 0.05;
  return concat(std::setprecision(std::fabs(factor - 1) < kNearOne ? 6 : 3), factor);
}

Finding scaled(Finding finding, double factor, double slack, std::size_t ranks,
               const RankLines& lines) {
  finding.cause = Cause::GradScaled;
  finding.evidence["factor"] = number(factor);
  finding.message = concat("the gradient is ", with_digits(factor), " times the reference's");
  const double size = std::max(factor, 1 / factor);
  const auto count = static_cast<std::size_t>(std::lround(std::min(size, 1e9)));
  const bool counts_ranks = factor > 0 && count > 1 && ranks % count == 0 &&
                            std::fabs(size / static_cast<double>(count) - 1) <= slack;
  if (counts_ranks && factor < 1 && lines.outside_autograd) {
    finding.source = lines.outside_autograd;
    finding.message += ": autograd does not know this collective, so its backward is left out";
    finding.fix =
        "use the collective from torch.distributed.nn.functional, or keep it out of the loss";
  } else if (counts_ranks) {
    finding.source = factor > 1 || !lines.scaling ? lines.reduction : lines.scaling;
    finding.fix = factor > 1
                      ? "take the mean over the ranks in place of the sum, and reduce only once"
                      : "divide by the number of ranks only once; DDP and FSDP do so already";
  } else {
    finding.source = lines.scaling;
    finding.fix = "clip by the norm of all shards together, and divide the loss by a global count";
  }
  return finding;
}

Finding scaled_apart(Finding finding, const std::vector<Copies>& groups, const Fit& made,
                     const LinesOf& lines_of) {
  std::vector<double> factors;
  factors.reserve(made.factors.size());
  for (const double inverse : made.factors) factors.push_back(inverse != 0 ? 1 / inverse : 1);
  const auto worst =
      std::ranges::max_element(factors, {}, [](double factor) { return std::fabs(factor - 1); });
  finding.cause = Cause::GradScaled;
  finding.rank = groups[worst - factors.begin()][0].rank;
  finding.evidence["factor"] = number(*worst);
  finding.evidence["factors"] = factors;
  finding.message = concat("each shard of the gradient is off by a factor of its own, ",
                           with_digits(*worst), " on rank ", finding.rank);
  finding.fix =
      "clip by the norm of the whole gradient: sum the shards' squares over the ranks first";
  finding.source = lines_of(finding.rank).scaling;
  return finding;
}

// "[0:8, :]"
std::string indices_of(const Placement& part) {
  std::vector<std::string> axes;
  for (std::size_t dim = 0; dim < part.whole.size(); ++dim) {
    std::vector<std::string> ranges;
    for (const auto& [start, size] : part.segments[dim])
      ranges.push_back(size == part.whole[dim] ? ":" : concat(start, ":", start + size));
    axes.push_back(join(ranges, " and "));
  }
  return concat("[", join(axes, ", "), "]");
}

}  // namespace

std::optional<Finding> blame_reduction(const Trace& candidate, const Comparison& comparison,
                                       const Outcome& fault, const LinesOf& lines_of) {
  std::vector<const Outcome*> wrong;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.step == fault.step && outcome.mismatch == Mismatch::Values &&
        is_gradient(outcome.site().kind)) {
      wrong.push_back(&outcome);
    }
  }
  if (wrong.empty()) return std::nullopt;
  // The last is nearest to the loss, and so to the missing reduction.
  std::ranges::reverse(wrong);
  for (const Outcome* outcome : wrong) {
    const auto groups = pieces_of(candidate, outcome->site(), fault.step);
    if (const auto ranks = unlike_copies(groups, *outcome)) {
      return not_reduced(describe_divergence(*outcome, comparison, false), *ranks,
                         lines_of(ranks->second));
    }
  }

  // A factor fits any few numbers.
  const Outcome& largest = **std::ranges::max_element(
      wrong, {}, [](const Outcome* outcome) { return element_count(outcome->reference->shape); });
  const Finding finding = describe_divergence(largest, comparison, false);
  const Sketch wanted = largest.reference->fingerprint.whole_sketch();
  const double allowed = allowed_rest(largest);
  if (const Fit one = fit(largest.candidate->fingerprint.whole_sketch(), {wanted});
      one.rest <= allowed) {
    return scaled(finding, one.factors[0], allowed, candidate.ranks.size(), lines_of(0));
  }
  const std::vector<Copies> groups = pieces_of(candidate, largest.site(), fault.step);
  if (groups.size() < 2 || groups.size() > kMostFactors) return std::nullopt;
  std::vector<Sketch> terms;
  terms.reserve(groups.size());
  for (const Copies& copies : groups) terms.push_back(weighted_sketch(*copies[0].record));
  const Fit each = fit(wanted, terms);
  if (each.rest > allowed) return std::nullopt;
  return scaled_apart(finding, groups, each, lines_of);
}

void blame_stray(const Stray& stray, Finding& finding) {
  finding.cause = Cause::WrongShard;
  finding.site = {stray.name, Kind::State};
  finding.rank = stray.rank;
  finding.message = concat("rank ", stray.rank, " holds ", indices_of(stray.held),
                           " of this tensor, where its place is ", indices_of(stray.due));
  finding.fix = "cut every tensor by the rank's index in its own group, in one order";
  finding.evidence["held"] = indices_of(stray.held);
  finding.evidence["due"] = indices_of(stray.due);
}

}  // namespace gradaudit
