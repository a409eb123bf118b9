#include "checks/audit.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

using ::testing::HasSubstr;

// Four steps of a parameter whose state is off by `drift` from step 2 on.
Trace trace_of(const RunPlan& plan, float drift = 0, const std::string& name = "w") {
  Trace trace;
  trace.facts = {.backend = "replay", .device = "cpu", .watched = true, .names = {name}};
  if (plan.role != Role::Reference) trace.facts.replays = {2};
  for (int step = 0; step < 4; ++step) {
    const float state = static_cast<float>(step) + (step >= 2 ? drift : 0);
    trace.steps.push_back(
        {step, {record<float>(name, Kind::State, {state, 1}, !plan.keep.empty())}});
  }
  return trace;
}

TEST(Audit, EqualRunsPassAfterThreeRuns) {
  std::vector<Role> roles;
  const Report report = audit({}, [&roles](const RunPlan& plan) {
    roles.push_back(plan.role);
    return trace_of(plan);
  });
  EXPECT_EQ(report.verdict, Verdict::Pass);
  EXPECT_TRUE(report.bitwise);
  EXPECT_EQ(roles, (std::vector{Role::Reference, Role::Candidate, Role::Bare}));
}

TEST(Audit, AFaultThatProbesHideStillFails) {
  const Report report = audit(
      {}, [](const RunPlan& plan) { return trace_of(plan, plan.role == Role::Bare ? 1 : 0); });
  ASSERT_EQ(report.verdict, Verdict::Fail);
  EXPECT_EQ(report.findings.at(0).step, 2);
  EXPECT_THAT(to_text(report), HasSubstr("only the run without probes shows this fault"));
}

TEST(Audit, GrowsAFullLog) {
  const Report report = audit({}, [](const RunPlan& plan) {
    Trace trace = trace_of(plan);
    trace.lost = 20'000 - std::min<std::size_t>(plan.limits.records, 20'000);
    return trace;
  });
  EXPECT_EQ(report.verdict, Verdict::Pass);
}

TEST(Audit, LostRecordsAreNeverAPass) {
  const Report report = audit({}, [](const RunPlan& plan) {
    Trace trace = trace_of(plan);
    trace.lost = 5;
    return trace;
  });
  EXPECT_EQ(report.verdict, Verdict::Inconclusive);
  EXPECT_THAT(to_text(report), HasSubstr("records were lost"));
}

TEST(Report, KeepsNamesAsTextAndJsonValid) {
  const std::string name = "a\x1b[31m\"\n";
  const Report report = audit({}, [&name](const RunPlan& plan) {
    return trace_of(plan, plan.role == Role::Reference ? 0 : NAN, name);
  });
  EXPECT_THAT(to_text(report), HasSubstr(R"(a\x1b[31m"\x0a)"));
  const Json finding = Json::parse(to_json(report))["findings"][0];
  EXPECT_EQ(finding["site"], name);
  EXPECT_EQ(finding["cause"], "nonfinite");
  EXPECT_EQ(finding["evidence"]["values"]["worst"][0]["candidate"], "nan");
}

}  // namespace
}  // namespace gradaudit::testing
