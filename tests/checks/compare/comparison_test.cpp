#include "checks/compare/comparison.h"

#include "checks/compare/pooling.h"
#include "checks/report/coverage.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

std::string faults(const Comparison& comparison) {
  std::vector<std::string> texts;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.faulty()) texts.push_back(concat(outcome.step, " ", describe(outcome.site())));
  }
  return join(texts, ", ");
}

class Compare : public ::testing::Test {
 protected:
  [[nodiscard]] Comparison compared(Pairing pairing = {}) const {
    return compare(config, reference, candidate, noise, pairing);
  }

  [[nodiscard]] Comparison compared_bare() const {
    return compare_bare(config, reference, bare, compared());
  }

  [[nodiscard]] std::string not_checked() const {
    return gaps(measure_coverage(reference, candidate, compared()));
  }

  Config config;
  Trace reference = training();
  Trace candidate = training(Role::Candidate);
  Trace bare = as_planned({.role = Role::Bare}, training(Role::Bare));
  Noise noise;
};

TEST_F(Compare, CoversTheStartAndTheStepsThatBothRunsFinished) {
  candidate.steps.erase(candidate.steps.begin() + 1);
  const Coverage coverage = measure_coverage(reference, candidate, compared());
  EXPECT_EQ(coverage.steps, 3);
  EXPECT_EQ(coverage.sites, 11);
  EXPECT_EQ(coverage.tensors, 2 + 3 * 11);
  EXPECT_EQ(coverage.replays, 2);
  EXPECT_TRUE(compared().bitwise());
}

TEST_F(Compare, ActivationsOfOneRunAreListedAndNoFault) {
  drop(candidate.steps[1], "fc", Kind::Grad);
  candidate.steps[2].records.push_back(at(candidate, 2, kValue));
  EXPECT_EQ(faults(compared()), "");
  EXPECT_EQ(compared().one_sided, (std::set{kValue, kGrad}));
  EXPECT_EQ(not_checked(), "seen in one run only, or more often there: fc (value), fc (grad)");
}

TEST_F(Compare, AMissingGradientIsAFaultUnlessTheUpdateIsTheSame) {
  for (const Kind kind : {Kind::ParamGrad, Kind::AccumulatedGrad, Kind::FinalGrad}) {
    drop(candidate.steps[1], "w", kind);
  }
  EXPECT_EQ(faults(compared()), "");
  scale(at(candidate, 1, kState), 2);
  EXPECT_EQ(faults(compared()),
            "1 w (param_grad), 1 w (accumulated_grad), 1 w (final_grad), 1 w (state)");
  candidate.facts.names.erase("w");
  EXPECT_EQ(faults(compared()), "1 w (state)");
}

TEST_F(Compare, OptimizerStateMayBeAbsentWhereItIsZeroOrUnreadable) {
  const Site moment{"w:exp_avg", Kind::State};
  reference.steps[0].records.push_back(record<float>(moment.name, moment.kind, {0, 0}));
  reference.steps[1].records.push_back(record<float>(moment.name, moment.kind, {0, 1}));
  EXPECT_EQ(faults(compared()), "1 w:exp_avg (state)");
  candidate.unreadable[moment] = "a sparse tensor";
  EXPECT_EQ(faults(compared()), "");
  EXPECT_TRUE(has(not_checked(), "probes cannot read a sparse tensor: w:exp_avg (state)"));
}

TEST_F(Compare, AnInputIsHarmlessWhileItsModulesOutputsAgree) {
  scale(at(candidate, 1, kInput), 2);
  EXPECT_EQ(faults(compared()), "");
  EXPECT_EQ(not_checked(), "inputs that differ while their module's outputs agree: fc (input)");
  scale(at(candidate, 1, kValue), 2);
  EXPECT_EQ(faults(compared()), "1 fc (input), 1 fc (value)");
}

TEST_F(Compare, WhatAnOptimizerLeavesInGradIsTheLoopsOwnAffair) {
  const auto leave = [](Trace& trace, float size) {
    trace.steps[1].records.push_back(record<float>("w", Kind::SurvivingGrad, {size}));
  };
  leave(reference, 1);
  leave(candidate, 1);
  leave(bare, 2);
  // It is all that a bare run sees of gradients, so there it counts if the loops leave it alike.
  EXPECT_EQ(faults(compared_bare()), "1 w (final_grad)");
  candidate.steps[1].records.back() = bare.steps[1].records.back();
  EXPECT_EQ(faults(compared()), "");
  EXPECT_EQ(faults(compared_bare()), "");
  reference.facts.optimized = candidate.facts.optimized = {};
  EXPECT_EQ(faults(compared()), "1 w (final_grad)");
}

TEST_F(Compare, ABareRunOwesOnlyItsState) {
  EXPECT_EQ(faults(compared_bare()), "");
  EXPECT_TRUE(compared_bare().one_sided.empty());
  drop(bare.steps[3], "w");
  EXPECT_EQ(faults(compared_bare()), "3 w (state)");
}

TEST_F(Compare, AWholeBatchSharesOnlyFinalGradientsAndState) {
  for (Record& one : candidate.steps[2].records) scale(one, one.site.name == "v" ? 1 : 2);
  EXPECT_EQ(faults(compared({.whole_batch = true})), "2 w (final_grad), 2 w (state)");
}

TEST_F(Compare, OnlyACompiledResultIsHeldToItsDeviceAndRequiresGrad) {
  at(candidate, 1, kValue).requires_grad = true;
  at(candidate, 2, kValue).device = 0;
  EXPECT_EQ(faults(compared({.compiles_same_loop = true})), "");
  candidate.facts.results = {"fc"};
  EXPECT_EQ(faults(compared({.compiles_same_loop = true})), "1 fc (value), 2 fc (value)");
  EXPECT_EQ(faults(compared()), "");
}

TEST_F(Compare, NoiseExcusesFourTimesItselfAtItsSiteInNeighbouringSteps) {
  Trace jittered = training();
  scale(at(jittered, 1, kValue), 1.001F);
  noise.add(reference, jittered);
  noise.add(reference, reference);  // A quieter run takes nothing back.
  for (int step = 0; step < 4; ++step) scale(at(candidate, step, kValue), 1.003F);
  scale(at(candidate, 1, kGrad), 1.003F);
  EXPECT_EQ(faults(compared()), "1 fc (grad), 3 fc (value)");
  scale(at(candidate, 0, kValue), 1.002F);
  EXPECT_EQ(faults(compared()), "0 fc (value), 1 fc (grad), 3 fc (value)");
}

TEST_F(Compare, WhatComesAndGoesInNoiseRunsIsNotChecked) {
  Trace jittered = training();
  drop(jittered.steps[1], "w");
  drop(candidate.steps[1], "w");
  at(jittered, 2, kValue) = record("fc", Kind::Value, normal(5, 1));
  scale(at(candidate, 2, kValue), 2);
  noise.add(reference, jittered);
  EXPECT_EQ(faults(compared()), "");
  EXPECT_TRUE(has(not_checked(), "as noisy as they are large in some step: fc (value)"));
}

TEST_F(Compare, EqualNansAndLateWatchingAreListedAsNotChecked) {
  for (Trace* trace : {&reference, &candidate}) scale(at(*trace, 1, kGrad), NAN);
  EXPECT_EQ(not_checked(), "all NaN in both runs in some step: fc (grad)");
  candidate.facts.watched_late = true;
  EXPECT_TRUE(has(not_checked(), "run.watch came after a capture"));
}

TEST_F(Compare, SensitivityIsTheMedianLimitOfGradientsOrElseOfUpdatesOrValues) {
  config = config_of(R"(probes: [{match: "*", tolerance: {relative: 0.5}},
      {match: fc, kinds: value, tolerance: {relative: 0.4}},
      {match: fc, kinds: grad, tolerance: {relative: 0.3}},
      {match: w, kinds: [param_grad, accumulated_grad, final_grad], tolerance: {relative: 0.2}},
      {match: v, kinds: [param_grad, accumulated_grad, final_grad], tolerance: {relative: 0.1}}])");
  EXPECT_EQ(measure_sensitivity(compared()), 0);
  scale(at(candidate, 0, kValue), 1.001F);
  EXPECT_EQ(measure_sensitivity(compared()), 0.2);
  for (Step& step : candidate.steps) {
    std::erase_if(step.records, [](const Record& one) { return is_gradient(one.site.kind); });
  }
  EXPECT_EQ(measure_sensitivity(compared()), 0.5);
  for (Step& step : candidate.steps) {
    std::erase_if(step.records, [](const Record& one) { return one.site.kind == Kind::State; });
  }
  EXPECT_EQ(measure_sensitivity(compared()), 0.4);
}

TEST(Pooling, AddsUpTheActivationsOfASite) {
  const Step whole{0, {value<float>({1, -4, 2})}};
  const Step parts{0,
                   {value<float>({1, -4}), value<float>({2}), record<float>("x", Kind::Grad, {9})}};
  ASSERT_EQ(pool(parts).size(), 1);
  const Pooled pooled = pool(parts).at({"x", Kind::Value});
  EXPECT_NEAR(pooled.squares, 21, 1e-5);
  EXPECT_EQ(pooled.largest, 4);
  EXPECT_EQ(pooled.rows, 3);
  EXPECT_TRUE(is_split(whole, parts));
  EXPECT_FALSE(is_split(parts, whole));
  EXPECT_FALSE(is_split(whole, whole));
  EXPECT_FALSE(is_split(whole, {0, {whole.records[0], whole.records[0]}}));
}

}  // namespace
}  // namespace gradaudit::testing
