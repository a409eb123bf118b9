#include "checks/compare/local.h"

#include "checks/explain/pattern.h"
#include "checks/runs/anchors.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

using Ruling = LocalJudgement::Ruling;
using Yardstick = Local::Yardstick;

constexpr Deviation kRounding{0.002, 0, 0.003, 0.003};
constexpr Deviation kHalfPercent{0.0055, 0.005, 0.006, 0.006};
constexpr Deviation kSpread{0.02, 0, 0.03, 0.03};

// One large bf16 gradient.
class Judging : public ::testing::Test {
 protected:
  Judging() {
    record_->dtype = DType::BFloat16;
    record_->shape = {256, 256};
  }

  Ruling add(Yardstick yardstick, Deviation eager) {
    measured_.eager = eager;
    local_.add(trace_, {measured_}, yardstick, false);
    return local_.of(record_)->ruling;
  }

  Ruling after_all_runs(Deviation candidate, Trail trail = Trail::Plain) {
    local_ = {};
    measured_.candidate = candidate;
    measured_.trail = trail;
    Ruling ruling = add(Yardstick::Eager, kRounding);
    for (int run = 0; run < kDitheredRuns; ++run) ruling = add(Yardstick::Dithered, kRounding);
    return ruling;
  }

  std::string pattern() {
    Finding finding;
    add_pattern(*local_.of(record_), finding);
    return finding.details.at(0).text;
  }

  Trace trace_ = training(Role::Candidate);
  Record* record_ = &at(trace_, 0, kGrad);
  Measurement measured_{.site = kGrad, .eps = info(DType::BFloat16).eps};
  Local local_;
};

TEST_F(Judging, HalfAPercentIsWrongAndRoundingIsNot) {
  EXPECT_EQ(after_all_runs(kRounding), Ruling::Agrees);
  EXPECT_EQ(after_all_runs(kHalfPercent), Ruling::Wrong);
  EXPECT_EQ(pattern(), "it is 0.5% too large");
}

TEST_F(Judging, ATippedChoiceTakesFurtherRunsOnlyIfAFactorMayExplainIt) {
  measured_.trail = Trail::Fragile;
  measured_.candidate = kSpread;
  EXPECT_EQ(add(Yardstick::Eager, kRounding), Ruling::Open);
  EXPECT_EQ(after_all_runs(kHalfPercent, Trail::Fragile), Ruling::Wrong);
}

TEST_F(Judging, AnExactEagerKernelLeavesRoomForOneRounding) {
  measured_.candidate = kRounding;
  EXPECT_EQ(add(Yardstick::Eager, {}), Ruling::Agrees);
}

TEST_F(Judging, BehindAChoiceOnlyAFactorIsWrong) {
  EXPECT_EQ(after_all_runs(kSpread), Ruling::Wrong);
  EXPECT_EQ(after_all_runs(kSpread, Trail::Fragile), Ruling::Open);
  EXPECT_EQ(after_all_runs(kSpread, Trail::Opaque), Ruling::Open);
  EXPECT_EQ(after_all_runs({0.5, 0, 0.6, 0.6}, Trail::Opaque), Ruling::Wrong);
  EXPECT_EQ(after_all_runs(kHalfPercent, Trail::Fragile), Ruling::Wrong);
}

TEST_F(Judging, AnErrorThatVariesFromRunToRunGetsAWideLimit) {
  measured_.candidate = {0.02, 0, 0, 0};
  EXPECT_EQ(add(Yardstick::Eager, kRounding), Ruling::Doubtful);
  EXPECT_EQ(add(Yardstick::Dithered, {0.004, 0, 0, 0}), Ruling::Doubtful);
  EXPECT_EQ(add(Yardstick::Dithered, {0.001, 0, 0, 0}), Ruling::Agrees);
}

TEST_F(Judging, TheCandidatesOwnRoundingExcusesOnlySoMuch) {
  measured_.candidate = kSpread;
  add(Yardstick::Eager, kRounding);
  EXPECT_EQ(add(Yardstick::Own, kSpread), Ruling::Doubtful);
  EXPECT_EQ(add(Yardstick::Own, {0.015, 0, 0.02, 0.02}), Ruling::Agrees);
}

TEST_F(Judging, NeighbouringRowsAreToldAsARange) {
  measured_.rows = {
      .indices = {253, 254, 255}, .count = 3, .share = 0.01, .rest = 0.002, .factor = 0};
  EXPECT_EQ(after_all_runs({0.1, -0.01, 1, 0.2}), Ruling::Wrong);
  EXPECT_EQ(pattern(), "rows 253 to 255 are zero");
}

TEST(Anchors, WholeStepsAreKeptWhileTheyFitAndThenWindows) {
  constexpr std::uint64_t kRecord = 32 * sizeof(float);
  const Trace trace = training();
  // A step has 7 tensors, and 4 repeats that count a quarter each.
  const std::vector<Anchoring> steps = plan_windows(trace, (2 + 2 * 8 + 7) * kRecord);
  ASSERT_EQ(steps.size(), 1U);
  EXPECT_EQ(steps[0].last_step, 1);
  EXPECT_FALSE(steps[0].sites);

  EXPECT_FALSE(plan_windows(trace, 8 * kRecord).at(0).sites);  // It borrows the bare run's room.
  const std::vector<Anchoring> windows = plan_windows(trace, 6 * kRecord);
  ASSERT_EQ(windows.size(), 3U);
  for (const Site& site : {kGrad, kState, Site{"v", Kind::State}}) {
    const auto has_it = [&site](const Anchoring& window) { return window.has(site); };
    EXPECT_EQ(std::ranges::count_if(windows, has_it), 1) << site.name;
  }
}

TEST(Anchors, ASensitivityIsToldInPercentAndNeverTooSmall) {
  EXPECT_EQ(percent(0.00431), "0.44%");
  EXPECT_EQ(percent(0.05), "5%");
  EXPECT_EQ(percent(0.3), "30%");
}

}  // namespace
}  // namespace gradaudit::testing
