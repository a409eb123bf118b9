// Differences that prove no fault, and passes that would prove nothing.
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

constexpr const char* kUnrepeated = "the loop does not repeat itself";

// From the candidate's first run on, every run has `factor` in one gradient.
Report patched_by(float factor) {
  bool is_patched = false;
  return audit_of("", [&](const RunPlan& plan, Trace& trace) {
    is_patched = is_patched || plan.role != Role::Reference;
    if (is_patched) scale(at(trace, 1, kGrad), factor);
    if (plan.jitter) scale_steps(trace, 1.000002F);
  });
}

TEST(Repetition, WhatTheCandidateLeavesBehindIsExcusedOnlyAsFarAsRounding) {
  EXPECT_TRUE(is_inconclusive(patched_by(1.1F), kUnrepeated));
  EXPECT_TRUE(is_inconclusive(patched_by(1.00005F), kUnrepeated));
  EXPECT_EQ(gist(patched_by(1.000001F)), "pass");
}

TEST(Repetition, DataThatDiffersOnlyInALaterRerunBlamesNobody) {
  for (const int odd_run : {4, 99}) {
    int references = 0;
    const Report report = audit_of("", [&](const RunPlan& plan, Trace& trace) {
      if (plan.role != Role::Reference) {
        scale(at(trace, 1, kInput), -1);
        scale(at(trace, 1, kValue), -1);
      }
      if (plan.role == Role::Reference && ++references == odd_run) {
        scale(at(trace, 3, kInput), -1);
        scale(at(trace, 3, kValue), -1);
      }
    });
    EXPECT_EQ(gist(report), odd_run == 4 ? "inconclusive" : "different_inputs in 1 at fc (input)");
  }
}

TEST(Repetition, ACandidateThatWaversOnlyByRoundingIsNoRace) {
  for (const float waver : {1e-6F, 0.5F}) {
    float runs = 0;
    const Report report = audit_of(
        "", in_candidate([&](Trace& trace) { scale(at(trace, 1, kGrad), 2 + waver * ++runs); }));
    EXPECT_EQ(report.findings.at(0).cause,
              waver < 0.1 ? Cause::WrongBackward : Cause::Nondeterministic);
  }
}

// In step 1 the gradients overflow, and the parameters stay as they were.
void skip_update(Trace& trace, float gradient = INFINITY) {
  for (const char* name : {"w", "v"}) {
    drop(trace.steps[1], name, Kind::FinalGrad);
    at(trace, 1, {name, Kind::State}) = at(trace, 0, {name, Kind::State});
    scale(at(trace, 1, {name, Kind::ParamGrad}), gradient);
  }
}

TEST(Scalers, ThatSkipOtherUpdatesAreNoFaultWhereAnOverflowIsNear) {
  for (const float size : {1.0F, 20000.0F}) {
    const Report report = audit_of("", [size](const RunPlan& plan, Trace& trace) {
      scale(at(trace, 1, kGrad), size);
      if (plan.role != Role::Reference) skip_update(trace);
    });
    EXPECT_EQ(gist(report), size == 1 ? "nonfinite in 1 at w (param_grad)" : "inconclusive");
  }
}

TEST(Scalers, ThatSkipTheSameUpdateMayOverflowInOtherPlaces) {
  const Report report = audit_of("", [](const RunPlan& plan, Trace& trace) {
    skip_update(trace, plan.role == Role::Reference ? INFINITY : NAN);
  });
  EXPECT_EQ(gist(report), "pass");
  EXPECT_TRUE(has(gaps(report), "both runs skipped the update: step 1"));
}

TEST(Noise, ASiteWhoseShapeComesAndGoesPassesNoNaNAndNoBlowUp) {
  for (const auto& [factor, verdict] :
       {std::pair(2.0F, Verdict::Pass), {1000.0F, Verdict::Fail}, {NAN, Verdict::Fail}}) {
    const Report report = audit_of("", [factor](const RunPlan& plan, Trace& trace) {
      if (plan.jitter) at(trace, 1, kValue).shape = {16, 2};
      if (plan.role != Role::Reference) scale(at(trace, 1, kValue), factor);
    });
    EXPECT_EQ(report.verdict, verdict) << factor;
  }
}

TEST(Activity, AWarmUpAndAFirstReplayVouchForNothing) {
  for (const int first_idle : {2, 3, 4}) {
    const Report report = audit_of("", [first_idle](const RunPlan&, Trace& trace) {
      for (Step& step : std::span(trace.steps).subspan(first_idle)) {
        for (Record& one : step.records) scale(one, is_gradient(one.site.kind) ? 0 : 1);
      }
    });
    EXPECT_EQ(gist(report), first_idle < 4 ? "inconclusive" : "pass");
  }
}

TEST(Scripts, AWarmUpThatOnlyOneMakesAndTakesBackIsNoFault) {
  const Report report = audit_of(
      "",
      [](const RunPlan& plan, Trace& trace) {
        trace.facts.is_script = true;
        if (plan.role == Role::Reference) return;
        std::swap(trace.steps[0].records, trace.steps[2].records);
      },
      kTwoLoops);
  EXPECT_TRUE(is_inconclusive(report, "after a warm-up of 2 updates"));
}

}  // namespace
}  // namespace gradaudit::testing
