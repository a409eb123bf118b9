#include "checks/report/verdict.h"

#include "checks/report/ballots.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

using Part = Place::Part;
using Sort = Obstacle::Sort;

// Its summary is its name.
Finding finding(const std::string& name, std::optional<int> step, Place place = {},
                Cause cause = Cause::WrongUpdate) {
  return {.cause = cause,
          .step = step,
          .site = Site{name, Kind::State},
          .place = place,
          .summary = name,
          .message = name};
}

Report decided(Casebook casebook, const std::string& settings = "", bool bitwise = true) {
  return decide(config_of(settings), std::move(casebook),
                {.bitwise = bitwise, .coverage = {.steps = 3}});
}

Report failed(int step, Place place = {}) {
  return decided({.findings = {finding("w", step, place)}});
}

std::vector<std::string> ballots_of(const std::vector<Report>& reports) {
  std::vector<std::string> ballots(reports.size());
  std::ranges::transform(reports, ballots.begin(), ballot_of);
  return ballots;
}

TEST(Verdict, TheEarliestFindingSpeaksAndItsConsequencesAreDropped) {
  const std::vector<Finding> in_order = {
      finding("an earlier step", 0, {Part::End}),
      finding("inputs", 1, {Part::Inputs}),
      finding("start of ranks", 1, {Part::StartOfRanks}),
      finding("start", 1, {Part::Start}),
      finding("reduction", 1, {Part::Reduction}),
      finding("whole batch", 1, {Part::WholeBatch}),
      finding("record 2", 1, {.record = 2}),
      finding("just before record 3", 1, {.record = 3, .is_at_record = false}),
      finding("record 3", 1, {.record = 3}),
      finding("sums", 1, {Part::Sums}),
      finding("end", 1, {Part::End}),
      finding("outside any step", std::nullopt, {Part::Inputs})};
  Casebook casebook;
  for (auto first = in_order.rbegin(); first != in_order.rend(); ++first) {
    casebook.findings.push_back(*first);
    const Report report = decided(casebook);
    EXPECT_EQ(report.verdict, Verdict::Fail);
    EXPECT_EQ(report.summary, first->summary);
    EXPECT_EQ(report.findings.size(), 1);
    EXPECT_FALSE(report.bitwise);
    EXPECT_EQ(first_fault({}, casebook), &casebook.findings.back());
  }
}

TEST(Verdict, KeepsALaterFindingThatStandsAlone) {
  Casebook casebook{.findings = {finding("c", 3), finding("b", 2), finding("a", 1)}};
  casebook.findings[0].stands_alone = true;
  EXPECT_EQ(messages(decided(casebook).findings), "a\nc\n");
}

TEST(Verdict, AllowedFindingsBecomeOneNoteForEachCauseAndSite) {
  const Report report = decided({.findings = {finding("a", 2), finding("a", 0), finding("b", 1)},
                                 .notes = {{.message = "n"}}},
                                "allow: {cause: wrong_update}");
  EXPECT_EQ(report.verdict, Verdict::Pass);
  EXPECT_EQ(report.summary, "no finding but the allowed in 3 steps");
  EXPECT_EQ(gist(report.notes), "wrong_update in 0 at a (state); wrong_update in 1 at b (state)");
  EXPECT_EQ(messages(report.notes), "a (allowed by the config)\nb (allowed by the config)\nn\n");
}

TEST(Verdict, AnAllowanceCoversNoOtherSiteOrCause) {
  for (const Finding& other : {finding("b", 1), finding("a", 1, {}, Cause::Nonfinite)}) {
    const Report report =
        decided({.findings = {finding("a", 0), other}}, "allow: {cause: wrong_update, match: a}");
    EXPECT_EQ(gist(report), gist(std::vector{other}));
    EXPECT_EQ(gist(report.notes), "wrong_update in 0 at a (state)");
  }
}

TEST(Verdict, ShowsOnlyTheFirstSortOfObstacle) {
  Casebook casebook;
  for (const Sort sort : {Sort::Subject, Sort::Coverage, Sort::Comparison, Sort::Recording}) {
    const std::string name = concat(static_cast<int>(sort));
    casebook.obstacles.push_back({name + "a", "", sort});
    casebook.obstacles.push_back({name + "b", "", sort});
    const Report report = decided(casebook);
    EXPECT_EQ(report.verdict, Verdict::Inconclusive);
    EXPECT_EQ(messages(report.obstacles), concat(name, "a\n", name, "b\n"));
    EXPECT_EQ(report.summary, sort == Sort::Recording ? "a recording ended early"
                                                      : "this audit could not have seen a bug");
  }
}

TEST(Verdict, OnlyAFindingThatIsNotAllowedOutweighsAnObstacle) {
  const Casebook casebook{.findings = {finding("a", 0)}, .obstacles = {{"too short"}}};
  EXPECT_EQ(decided(casebook).verdict, Verdict::Fail);
  EXPECT_TRUE(decided(casebook).obstacles.empty());
  EXPECT_TRUE(is_inconclusive(decided(casebook, "allow: {cause: wrong_update}"), "too short"));
}

TEST(Verdict, APassSaysHowCloseAndHasNotesOfItsOwn) {
  Casebook casebook{.notes_on_a_pass = {{.message = "n"}}, .gaps = {{"gap"}}};
  EXPECT_EQ(decided(casebook).summary, "equal bit for bit in 3 steps");
  EXPECT_EQ(decided(casebook, "", false).summary, "within tolerance in 3 steps");
  EXPECT_EQ(messages(decided(casebook).notes), "n\n");
  casebook.obstacles = {{"too short"}};
  EXPECT_EQ(messages(decided(casebook).notes), "");
  casebook.findings = {finding("a", 0)};
  EXPECT_EQ(messages(decided(casebook).notes), "");
  EXPECT_EQ(gaps(decided(casebook)), "gap");
}

TEST(Ballots, ElectTheRankThatWentWrongFirst) {
  const std::vector<Report> by_urgency = {
      failed(1, {Part::Reduction}), failed(1, {.record = 2, .is_at_record = false}),
      failed(1, {.record = 2}),     failed(1, {.record = 10}),
      failed(2, {Part::Inputs}),    decided({.obstacles = {{"too short"}}}),
      decided({}, "", false),       decided({})};
  for (std::size_t i = 0; i < by_urgency.size(); ++i) {
    for (std::size_t j = 0; j < by_urgency.size(); ++j) {
      EXPECT_EQ(elect(ballots_of({by_urgency[i], by_urgency[j]})), j < i ? 1 : 0) << i << j;
    }
  }
}

TEST(Ballots, MakeOneReportTrueOfAllRanks) {
  std::vector<Report> reports = {decided({.gaps = {{"shared"}, {"own"}}}, "", false),
                                 decided({.obstacles = {{"too short"}}, .gaps = {{"shared"}}}),
                                 decided({.gaps = {{"own"}}})};
  reports[2].sensitivity = 0.25;
  Report report = reports[1];
  speak_for_all(report, ballots_of(reports));
  EXPECT_EQ(report.coverage.ranks, 3);
  EXPECT_FALSE(report.bitwise);
  EXPECT_EQ(report.sensitivity, 0.25);
  EXPECT_EQ(gaps(report), "shared\non rank 0, own");
  EXPECT_EQ(report.summary, "this audit could not have seen a bug on rank 1");
}

TEST(Ballots, CountTheGapsOfManyRanks) {
  std::vector<Report> reports(12);
  for (int rank = 0; rank < 12; ++rank) reports[rank] = decided({.gaps = {{concat("gap ", rank)}}});
  speak_for_all(reports[0], ballots_of(reports));
  EXPECT_TRUE(gaps(reports[0]).ends_with("on rank 8, gap 8\n3 more on other ranks"));
}

}  // namespace
}  // namespace gradaudit::testing
