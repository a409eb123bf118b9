#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

constexpr Loops kScripts{.has_other_reference = true, .is_script = true};

class OtherData : public ::testing::Test {
 protected:
  // The candidate's loader gives `samples`, and its first input is off, unless it is fed.
  Report audited(const std::vector<std::uint32_t>& samples, bool can_be_fed,
                 bool has_fixed_batches = false) {
    const auto loading = [&](const RunPlan& plan, Trace& trace) {
      shared.push_back(plan.shares_batches);
      trace.facts.samples["loader"] = {1, 2, 3};
      trace.facts.has_fixed_batches = has_fixed_batches;
      if (plan.role == Role::Reference || (can_be_fed && plan.shares_batches)) return;
      trace.facts.samples["loader"] = samples;
      for (const Site& site : {kInput, kValue}) scale(at(trace, 0, site), 2);
    };
    return audit_of("", loading, kScripts);
  }

  std::vector<bool> shared;  // Of each run.
};

TEST_F(OtherData, BothRunsAreMadeAgainWithTheSameBatches) {
  EXPECT_EQ(gist(audited({1, 5}, true)), "pass");
  EXPECT_EQ(shared, (std::vector{false, false, true, true, true}));
}

TEST_F(OtherData, BatchesThatCannotBeSharedEndTheAuditAfterTwoRuns) {
  EXPECT_TRUE(is_inconclusive(audited({1, 5}, true, true), "DataLoaders gave other samples"));
  EXPECT_EQ(shared.size(), 2);
}

TEST_F(OtherData, SharingIsTriedOnce) {
  EXPECT_TRUE(is_inconclusive(audited({1, 5}, false), "DataLoaders gave other samples"));
  EXPECT_EQ(shared.size(), 4);
}

TEST_F(OtherData, TheLoadersAreNotBlamedForWhatHappensToTheSameSamples) {
  EXPECT_EQ(gist(audited({1, 2, 3, 4}, true)), "different_inputs in 0 at fc (input)");
  EXPECT_EQ(std::ranges::count(shared, true), 0);
}

}  // namespace
}  // namespace gradaudit::testing
