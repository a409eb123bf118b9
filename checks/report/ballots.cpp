#include "checks/report/ballots.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "src/json.h"
#include "src/text.h"

namespace gradaudit {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gap, what, names)

std::string ballot_of(const Report& report) {
  const bool fails = report.verdict == Verdict::Fail;
  const auto [step, place] = fails ? report.findings.at(0).when() : When();
  const Json ballot = {
      {"urgency", fails ? 0 : (report.verdict == Verdict::Inconclusive ? 1 : 2)},
      {"when", std::tuple(step, place.part, place.record, place.is_at_record ? 1 : 0)},
      {"bitwise", report.bitwise},
      {"sensitivity", report.sensitivity},
      {"not_checked", nlohmann::json(report.coverage.not_checked)}};
  return dump_json(ballot);
}

int elect(const std::vector<std::string>& ballots) {
  // A pass within tolerance is a truer account of all than a bitwise one.
  const auto order = [](const std::string& text) {
    const Json ballot = Json::parse(text);
    return std::tuple(ballot["urgency"].get<int>(), ballot["when"].get<std::vector<std::int64_t>>(),
                      ballot["bitwise"].get<bool>());
  };
  return static_cast<int>(std::ranges::min_element(ballots, {}, order) - ballots.begin());
}

void speak_for_all(Report& report, const std::vector<std::string>& ballots) {
  constexpr std::size_t kMostGapsAdded = 8;
  report.coverage.ranks = static_cast<int>(ballots.size());
  std::vector<Gap>& gaps = report.coverage.not_checked;
  std::set<std::string> known;
  for (const Gap& gap : gaps) known.insert(gap.in_full());
  std::vector<Gap> others;
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const auto ballot = nlohmann::json::parse(ballots[rank]);
    report.bitwise = report.bitwise && ballot["bitwise"].get<bool>();
    report.sensitivity = std::max(report.sensitivity, ballot["sensitivity"].get<double>());
    for (const Gap& gap : ballot["not_checked"].get<std::vector<Gap>>()) {
      if (!known.insert(gap.in_full()).second) continue;
      others.push_back({concat("on rank ", rank, ", ", gap.what), gap.names});
    }
  }
  if (others.size() > kMostGapsAdded) {
    others[kMostGapsAdded] = {concat(others.size() - kMostGapsAdded, " more on other ranks")};
    others.resize(kMostGapsAdded + 1);
  }
  gaps.insert(gaps.end(), others.begin(), others.end());
  if (report.verdict == Verdict::Inconclusive)
    report.summary += concat(" on rank ", elect(ballots));
}

}  // namespace gradaudit
