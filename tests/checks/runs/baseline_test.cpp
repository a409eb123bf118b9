#include "checks/runs/baseline.h"

#include "checks/runs/lockstep.h"
#include "checks/runs/stored.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

class Running : public ::testing::Test {
 protected:
  Report audited(const std::string& settings, const Change& change, Loops loops = {}) {
    plans.clear();
    const auto noted = [&](const RunPlan& plan, Trace& trace) {
      plans.push_back(plan);
      change(plan, trace);
    };
    return audit_of(settings, noted, loops);
  }

  // Noise moves every tensor by 0.1%, and the candidate's state is off by `factor` in step 1.
  Report off_by(float factor, const std::string& settings = "") {
    return audited(settings, [factor](const RunPlan& plan, Trace& trace) {
      if (plan.jitter) scale_steps(trace, 1.001F);
      if (plan.role != Role::Reference) scale(at(trace, 1, kState), factor);
    });
  }

  // The number of each noise run, and its last step if it stops early.
  [[nodiscard]] std::string noise_runs() const {
    std::vector<std::string> runs;
    for (const RunPlan& plan : plans) {
      if (!plan.jitter) continue;
      runs.push_back(
          concat(plan.jitter->number, plan.last_step ? concat(":", *plan.last_step) : ""));
    }
    return join(runs, " ");
  }

  std::vector<RunPlan> plans;
};

TEST_F(Running, ATapeThatOverflowsIsTakenAgainWithMoreRoom) {
  constexpr std::size_t kNeeded = 100'000;
  Runs runs([&](const RunPlan& plan) {
    plans.push_back(plan);
    Trace trace;
    trace.tape.lost = kNeeded - std::min(kNeeded, plan.tape_records);
    return trace;
  });
  for (int i = 0; i < 2; ++i) EXPECT_EQ(runs.run({.tape_from = 0})->tape.lost, 0U);
  EXPECT_EQ(plans.size(), 3U);
}

// The model asks whether it is captured, and then gives an output that is `factor` times eager's.
void fork(const RunPlan& plan, Trace& trace, float factor) {
  trace.facts.asked_if_capturing = plan.role != Role::Reference;
  if (plan.role != Role::Reference || plan.capturing_steps) scale(at(trace, 2, kValue), factor);
  if (plan.jitter) scale_steps(trace, 1.001F);
}

TEST_F(Running, OneNoiseRunExcusesRounding) {
  const Report report = off_by(1.002F);
  EXPECT_EQ(report.summary, "within tolerance in 4 steps; an error of 0.41% would have shown");
  EXPECT_NEAR(report.sensitivity, 0.004, 0.001);
  EXPECT_EQ(noise_runs(), "0");
}

TEST_F(Running, ItsMirrorImageFollowsWhileAnythingIsInDoubt) {
  const Report report = audited("", [](const RunPlan& plan, Trace& trace) {
    if (plan.jitter) scale_steps(trace, plan.jitter->mirrored() ? 1.001F : 1.0001F);
    if (plan.role != Role::Reference) scale(at(trace, 1, kState), 1.002F);
  });
  EXPECT_EQ(gist(report), "pass");
  EXPECT_EQ(noise_runs(), "0 1");
}

TEST_F(Running, FourPairsReachPastAFaultBeforeItStands) {
  EXPECT_EQ(gist(off_by(1.01F, "seed: 7")), "wrong_update in 1 at w (state)");
  EXPECT_EQ(noise_runs(), "0 1 2:2 3:2 4:2 5:2 6:2 7:2");
  const Jitter last = plans.at(11).jitter.value_or(Jitter{});
  EXPECT_EQ(last.seed(), 7 + 3);
  EXPECT_TRUE(last.mirrored());
}

TEST_F(Running, NoNoiseIsMeasuredWhereItCouldExcuseNothing) {
  EXPECT_EQ(gist(off_by(1.002F, "tolerance: exact")), "wrong_update in 1 at w (state)");
  EXPECT_EQ(noise_runs(), "");
  const auto narrow = [](Trace& trace) { at(trace, 1, kValue).dtype = DType::BFloat16; };
  EXPECT_EQ(gist(audited("", in_candidate(narrow))), "wrong_forward in 1 at fc (value)");
  EXPECT_EQ(noise_runs(), "");
}

TEST_F(Running, NoiseStartsAtTheFirstComparedStepOnlyIfTheRunsAreEqualThere) {
  for (const float start : {1.0F, 1.002F}) {
    audited("steps: {from: 2}", [start](const RunPlan& plan, Trace& trace) {
      if (plan.role != Role::Reference) {
        scale(trace.start[0], start);
        scale(at(trace, 2, kState), 1.002F);
      }
      trace.steps.erase(trace.steps.begin(), trace.steps.begin() + 2);
    });
    const auto noisy = std::ranges::find(plans, "noise run 1", &RunPlan::purpose);
    ASSERT_TRUE(noisy != plans.end());
    EXPECT_EQ(noisy->jitter.value_or(Jitter{.first_step = -1}).first_step, start == 1 ? 2 : 0);
  }
}

TEST_F(Running, ValuesAreKeptOnlyWhereFingerprintsLeaveDoubt) {
  EXPECT_EQ(gist(off_by(1.001F, "tolerance: {relative: 0.01}")), "pass");
  EXPECT_EQ(plans.size(), 3);
  EXPECT_EQ(gist(off_by(1.009F, "tolerance: {relative: 0.01}")), "pass");
  ASSERT_EQ(plans.size(), 6);
  EXPECT_EQ(plans[5].keep, std::set{kState});
  EXPECT_EQ(gist(off_by(1.011F, "tolerance: {relative: 0.01}")), "wrong_update in 1 at w (state)");
}

TEST_F(Running, AScriptThatIsItsOwnReferenceIsNeverCompiledAsThat) {
  const Change wrong = in_candidate([](Trace& trace) { scale(at(trace, 1, kState), 2); });
  audited("backend: compile", wrong, {.is_script = true});
  ASSERT_GT(plans.size(), 3);
  for (const RunPlan& plan : plans) {
    EXPECT_TRUE(plan.role != Role::Reference || plan.stage == Stage::None) << plan.purpose;
  }
  audited("backend: compile", wrong, {.has_other_reference = true, .is_script = true});
  EXPECT_EQ(plans.at(0).stage, std::nullopt);
  audited("backend: eager", wrong, {.is_script = true});
  EXPECT_EQ(plans.at(0).stage, std::nullopt);
}

TEST_F(Running, TheCapturesPathBecomesTheReferenceIfItAgreesWithTheUsualOne) {
  const Report report =
      audited("", [](const RunPlan& plan, Trace& trace) { fork(plan, trace, 1.002F); });
  EXPECT_EQ(report.summary, "within tolerance in 4 steps; an error of 0.41% would have shown");
  EXPECT_NEAR(report.sensitivity, 0.004, 0.001);
  EXPECT_TRUE(has(messages(report.notes), "the model runs other ops while it is captured"));
  EXPECT_EQ(plans.at(3).capturing_steps, (std::set{2, 3}));
}

TEST_F(Running, ACapturesPathThatGivesOtherResultsIsAFault) {
  const Report report =
      audited("", [](const RunPlan& plan, Trace& trace) { fork(plan, trace, 2); });
  EXPECT_EQ(gist(report), "wrong_forward in 2 at fc (value)");
  EXPECT_EQ(messages(report.notes), "");
}

TEST_F(Running, PathsMayDrawOtherDropoutMasksAtTheSameRates) {
  for (const double rate : {0.1, 0.2}) {
    const Report report = audited("", [rate](const RunPlan& plan, Trace& trace) {
      fork(plan, trace, plan.without_dropout ? 1 : 2);
      if (plan.without_dropout) trace.facts.dropouts_left_out = {plan.capturing_steps ? rate : 0.1};
    });
    EXPECT_EQ(gist(report), rate == 0.1 ? "pass" : "wrong_forward in 2 at fc (value)");
  }
}

TEST_F(Running, LaterReferenceRunsStayOnTheCapturesPath) {
  const Report report = audited("", [](const RunPlan& plan, Trace& trace) {
    fork(plan, trace, 1.002F);
    if (plan.role != Role::Reference) scale(at(trace, 3, kState), 2);
  });
  EXPECT_EQ(gist(report), "wrong_update in 3 at w (state)");
  // The baseline, the other path, and the rerun and the noise that compare the paths come first.
  const auto later = std::span(plans).subspan(3 + 1 + 2);
  EXPECT_EQ(std::ranges::count(later, Role::Reference, &RunPlan::role), 1 + 8 + 1);
  for (const RunPlan& plan : later) {
    EXPECT_EQ(plan.capturing_steps.has_value(), plan.role == Role::Reference) << plan.purpose;
  }
}

TEST(Runner, MustMakeTheReferenceAndTheCandidate) {
  EXPECT_THROW(audit({}, [](const RunPlan&) { return std::nullopt; }), std::logic_error);
}

TEST(Runner, OfStoredTracesHasEachOnceAndNoOtherRun) {
  const Runner runner = stored_runs({.lost = 1}, {.lost = 2}, [](int number) {
    return number == 5 ? std::optional(Trace{.lost = 3}) : std::nullopt;
  });
  const std::vector<std::pair<RunPlan, int>> answers = {
      {{.role = Role::Bare}, 0},
      {{.keep = {kState}}, 0},
      {{.tape_from = 0}, 0},
      {{.role = Role::Candidate, .stage = Stage::Dynamo}, 0},
      {{.capturing_steps = std::set{2}}, 0},
      {{.without_dropout = true}, 0},
      {{.jitter = Jitter{4}}, 0},
      {{.jitter = Jitter{5}}, 3},
      {{.stage = Stage::None}, 1},
      {{.role = Role::Candidate}, 2},
      {{.role = Role::Reference}, 0},
      {{.role = Role::Candidate}, 0}};
  for (std::size_t i = 0; i < answers.size(); ++i) {
    EXPECT_EQ(runner(answers[i].first).value_or(Trace{}).lost, answers[i].second) << i;
  }
}

TEST(Runner, ThatAnswersNothingMoreStillGivesAFinding) {
  Trace candidate = training(Role::Candidate);
  scale(at(candidate, 1, kState), 1.01F);
  const Report report = audit({}, stored_runs(training(), candidate));
  EXPECT_EQ(gist(report), "wrong_update in 1 at w (state)");
  EXPECT_EQ(report.findings.at(0).reference_repeats, std::nullopt);
  EXPECT_FALSE(report.findings.at(0).evidence.contains("without_probes"));
}

TEST(Lockstep, OneRunServesRanksThatOnlyKeepOtherValues) {
  EXPECT_TRUE(is_same_run({}, {.purpose = "p", .keep = {kState}, .keep_step = 1, .limits = {9}}));
  EXPECT_FALSE(is_same_run({}, {.last_step = 1}));
  EXPECT_FALSE(is_same_run({.jitter = Jitter{0}}, {.jitter = Jitter{1}}));
}

}  // namespace
}  // namespace gradaudit::testing
