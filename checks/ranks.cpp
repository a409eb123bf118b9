#include "checks/ranks.h"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "src/store/transport.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Each site's last record in a step, on one rank.
using BySite = std::map<Site, const Record*>;

std::vector<BySite> on_each_rank(const Trace& trace, int index, bool before_step) {
  std::vector<BySite> ranks;
  for (const Trace& rank : trace.ranks) {
    BySite& sites = ranks.emplace_back();
    const Step* step = rank.find_step(index);
    if (step == nullptr) continue;
    for (const Record& record : before_step ? rank.start : step->records) {
      sites[record.site] = &record;
    }
  }
  return ranks;
}

bool is_same_everywhere(const Site& site, const std::vector<BySite>& ranks) {
  return !ranks.empty() && std::ranges::all_of(ranks, [&](const BySite& sites) {
    return sites.contains(site) && ranks[0].contains(site) &&
           !sites.at(site)->fingerprint.is_zero() &&
           sites.at(site)->fingerprint.hash == ranks[0].at(site)->fingerprint.hash;
  });
}

// The ranks that have one copy of a site, by what they hold.
using Camps = std::map<std::uint64_t, std::vector<int>>;

Finding describe_split(const Site& site, const Camps& camps, const std::vector<BySite>& ranks) {
  std::vector<std::vector<int>> parties;
  for (const auto& [hash, members] : camps) parties.push_back(members);
  std::ranges::sort(parties, {}, [](const std::vector<int>& members) {
    return std::pair(-std::ssize(members), members[0]);
  });
  const int usual = parties[0][0];
  const int odd = std::ranges::min(std::span(parties).subspan(1))[0];
  const auto norm = [&](int rank) { return ranks[rank].at(site)->fingerprint.norm; };
  const bool is_state = site.kind == Kind::State;
  return {.cause = Cause::RanksDisagree,
          .site = site,
          .rank = odd,
          .message = concat("this replicated ", is_state ? "parameter" : "gradient",
                            " differs between rank ", odd, " and rank ", usual),
          .fix = is_state ? "give every rank the same start, optimizer settings and schedule, and "
                            "skip an update on all ranks or on none"
                          : "reduce the gradients before the update: keep the last micro-batch, "
                            "forward and backward, out of no_sync, and call the DDP wrapper",
          .evidence = {{"ranks", parties}, {"norms", {number(norm(usual)), number(norm(odd))}}},
          .measure = concat("norm ", std::setprecision(9), norm(odd), " against ", norm(usual))};
}

std::optional<Finding> disagreement_in(const Config& config, const Trace& reference,
                                       const Trace& candidate, const Step& step, bool before_step) {
  const std::vector<BySite> ranks = on_each_rank(candidate, step.index, before_step);
  const std::vector<BySite> expected = on_each_rank(reference, step.index, before_step);
  for (const Record& record : before_step ? candidate.start : step.records) {
    const Site& site = record.site;
    if (site.kind != Kind::State && site.kind != Kind::FinalGrad) continue;
    if (!select(config, site)) continue;
    const std::optional<int> leader = candidate.facts.leader_of(site.name);
    // Equal state proves nothing, since shards may start from one seed.
    if (!leader && (site.kind == Kind::State || !is_same_everywhere(site, expected))) continue;
    Camps camps;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      if (ranks[rank].contains(site) &&
          candidate.ranks[rank].facts.leader_of(site.name) == leader) {
        camps[ranks[rank].at(site)->fingerprint.hash].push_back(rank);
      }
    }
    if (camps.size() < 2) continue;
    Finding finding = describe_split(site, camps, ranks);
    finding.step = step.index;
    return finding;
  }
  return std::nullopt;
}

// A skipped reduction explains a final gradient that differs from the reference's, and any weights
// that a fit finds. State that differs has better accounts on the rank where it went wrong.
Place place_of(const Site& site, const Config& config, const Step* reference) {
  if (site.kind == Kind::State) return {Place::Part::End};
  if (config.check == Config::Check::Accumulation || reference == nullptr) {
    return {Place::Part::Reduction};
  }
  const auto& records = reference->records;
  const auto first = std::ranges::find_if(
      records, [](const Record& record) { return record.site.kind == Kind::FinalGrad; });
  return {.record = first - records.begin(), .is_at_record = false};
}

using Moment = std::tuple<int, Place::Part, std::int64_t, bool>;

Moment moment_of(const Finding& finding) {
  const Place& place = finding.place;
  return {finding.step.value_or(std::numeric_limits<int>::max()), place.part, place.record,
          place.is_at_record};
}

}  // namespace

bool is_same_run(RunPlan one, RunPlan other) {
  for (RunPlan* plan : {&one, &other}) {
    plan->purpose.clear();
    plan->keep.clear();
    plan->keep_step.reset();
    plan->limits = {};
  }
  return pack(one) == pack(other);
}

Trace digest(const Config& config, const Trace& trace) {
  const bool with_sums = config.check == Config::Check::Accumulation;
  const auto shared = [&](const std::vector<Record>& records) {
    std::vector<Record> kept;
    for (const Record& record : records) {
      const Kind kind = record.site.kind;
      const bool is_replica =
          kind == Kind::State && trace.facts.replicas.contains(record.site.name);
      const bool is_term = with_sums && is_parameter_gradient(kind);
      if (!is_replica && !is_term && kind != Kind::FinalGrad) continue;
      Record& copy = kept.emplace_back(record);
      copy.values.reset();
      if (!is_term)
        copy.fingerprint = {.hash = record.fingerprint.hash,
                            .norm = record.fingerprint.norm,
                            .largest = record.fingerprint.largest};
    }
    return kept;
  };
  Trace small;
  small.facts.rank = trace.facts.rank;
  small.facts.replicas = trace.facts.replicas;
  small.facts.optimized = trace.facts.optimized;
  small.start = shared(trace.start);
  for (const Step& step : trace.steps) small.steps.push_back({step.index, shared(step.records)});
  return small;
}

std::optional<Finding> find_disagreement(const Config& config, const Trace& reference,
                                         const Trace& candidate) {
  if (candidate.ranks.size() < 2 || candidate.steps.empty()) return std::nullopt;
  if (auto finding = disagreement_in(config, reference, candidate, candidate.steps[0], true)) {
    finding->place = {Place::Part::StartOfRanks};
    finding->message += " before the step";
    return finding;
  }
  for (const Step& step : candidate.steps) {
    if (auto finding = disagreement_in(config, reference, candidate, step, false)) {
      finding->place =
          place_of(finding->site.value_or(Site{}), config, reference.find_step(step.index));
      return finding;
    }
  }
  return std::nullopt;
}

bool precedes(const Finding& one, const Finding& other) {
  return moment_of(one) < moment_of(other);
}

std::string ballot_of(const Report& report) {
  const bool fails = report.verdict == Verdict::Fail;
  const Json ballot = {{"urgency", fails ? 0 : (report.verdict == Verdict::Inconclusive ? 1 : 2)},
                       {"moment", fails ? moment_of(report.findings.at(0)) : Moment()},
                       {"bitwise", report.bitwise},
                       {"sensitivity", report.sensitivity},
                       {"not_checked", report.coverage.not_checked}};
  return ballot.dump(-1, ' ', false, Json::error_handler_t::replace);
}

int elect(const std::vector<std::string>& ballots) {
  // A pass within tolerance is a truer account of all than a bitwise one.
  const auto order = [](const std::string& text) {
    const Json ballot = Json::parse(text);
    return std::tuple(ballot["urgency"].get<int>(), ballot["moment"].get<Moment>(),
                      ballot["bitwise"].get<bool>());
  };
  return static_cast<int>(std::ranges::min_element(ballots, {}, order) - ballots.begin());
}

void speak_for_all(Report& report, const std::vector<std::string>& ballots) {
  constexpr std::size_t kMostGapsAdded = 8;
  report.coverage.ranks = static_cast<int>(ballots.size());
  std::vector<std::string>& gaps = report.coverage.not_checked;
  std::set<std::string> known(gaps.begin(), gaps.end());
  std::vector<std::string> others;
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const Json ballot = Json::parse(ballots[rank]);
    report.bitwise = report.bitwise && ballot["bitwise"].get<bool>();
    report.sensitivity = std::max(report.sensitivity, ballot["sensitivity"].get<double>());
    for (const std::string& gap : ballot["not_checked"].get<std::vector<std::string>>()) {
      if (known.insert(gap).second) others.push_back(concat("on rank ", rank, ", ", gap));
    }
  }
  if (others.size() > kMostGapsAdded) {
    others[kMostGapsAdded] = concat(others.size() - kMostGapsAdded, " more on other ranks");
    others.resize(kMostGapsAdded + 1);
  }
  gaps.insert(gaps.end(), others.begin(), others.end());
  if (report.verdict == Verdict::Inconclusive)
    report.summary += concat(" on rank ", elect(ballots));
}

}  // namespace gradaudit
