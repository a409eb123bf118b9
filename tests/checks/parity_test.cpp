#include "tests/tapes.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

Change off(int step, const Site& site, float factor = 2) {
  return in_candidate([=](Trace& trace) { scale(at(trace, step, site), factor); });
}

void stop_in(int step, Trace& trace) {
  trace.steps.resize(step);
  trace.facts.failure = {.step = step, .message = "it raised"};
}

TEST(Parity, NamesTheFirstDifferenceByItsPhase) {
  const std::vector<std::pair<Change, std::string>> cases = {
      {in_candidate([](Trace& trace) { scale(trace.start[1], 2); }),
       "start_state in 0 at v (state)"},
      {off(1, kValue), "wrong_forward in 1 at fc (value)"},
      {off(2, kGrad), "wrong_backward in 2 at fc (grad)"},
      {off(2, {"w", Kind::ParamGrad}), "wrong_backward in 2 at w (param_grad)"},
      {off(2, kFinalGrad), "wrong_update in 2 at w (final_grad)"},
      {off(3, kState), "wrong_update in 3 at w (state)"},
      {off(1, kGrad, INFINITY), "nonfinite in 1 at fc (grad)"},
      {in_candidate([](Trace& trace) { scale_steps(trace, 2); }),
       "different_inputs in 0 at fc (input)"},
      {in_candidate([](Trace& trace) { drop(trace.steps[1], "w"); }),
       "grad_missing in 1 at w (param_grad)"},
      {in_candidate([](Trace& trace) { stop_in(2, trace); }), "not_capturable in 2"}};
  for (const auto& [change, expected] : cases) EXPECT_EQ(gist(audit_of("", change)), expected);
}

TEST(Parity, SaysHowFarTheRunsAgreedAndHowMuchTheyDiffer) {
  const Report report = audit_of("tolerance: {rtol: 0.01}", off(2, kGrad, 1.5));
  EXPECT_EQ(report.summary, "equal bit for bit through step 1, then 1 of 11 tensors differs");
  EXPECT_NEAR(report.findings.at(0).relative_error.value_or(0), 0.5, 1e-6);
  EXPECT_EQ(report.findings.at(0).evidence.at("values").at("differing"), 32);
}

TEST(Parity, ReportsAFailureBesideAnEarlierDifference) {
  const Report report = audit_of("", in_candidate([](Trace& trace) {
                                   scale(at(trace, 1, kState), 2);
                                   stop_in(3, trace);
                                 }));
  EXPECT_EQ(gist(report), "wrong_update in 1 at w (state); not_capturable in 3");
}

TEST(Parity, AFailureThatOnlyProbesBringAboutProvesNothing) {
  const Report report = audit_of("", [](const RunPlan& plan, Trace& trace) {
    if (plan.role == Role::Candidate) stop_in(2, trace);
  });
  EXPECT_TRUE(is_inconclusive(report, "runs without probes, but with them, it raised"));
}

TEST(Parity, AfterAnAllowedFindingItWatchesTheSitesThatWereSpared) {
  for (const int step : {1, 3}) {
    const Report report =
        audit_of("allow: {cause: wrong_update, match: w}", in_candidate([step](Trace& trace) {
                   for (int each = 0; each < 4; ++each) scale(at(trace, each, kState), 2);
                   scale(at(trace, step, {"v", Kind::State}), 2);
                 }));
    EXPECT_EQ(gist(report), step == 1 ? "pass" : "wrong_update in 3 at v (state)");
    EXPECT_EQ(gist(report.notes), "wrong_update in 0 at w (state)");
    EXPECT_TRUE(has(gaps(report), "as a consequence of the allowed finding at w (state)"));
  }
}

TEST(Parity, ACandidateThatDoesNotRepeatItselfIsNondeterministic) {
  float factor = 1;
  const Report report =
      audit_of("", in_candidate([&factor](Trace& trace) { scale(at(trace, 2, kGrad), ++factor); }));
  EXPECT_EQ(gist(report), "nondeterministic in 2 at fc (grad)");
}

TEST(Parity, WithoutNoiseRunsOnlyALargeDifferenceIsAFault) {
  const auto audited = [](float factor) {
    return audit_of("", [factor](const RunPlan& plan, Trace& trace) {
      off(2, kGrad, factor)(plan, trace);
      if (plan.jitter) stop_in(1, trace);
    });
  };
  // The square root of float32's eps is 3.5e-4.
  EXPECT_TRUE(is_inconclusive(audited(1.0001F), "rounding could not be measured"));
  EXPECT_EQ(gist(audited(1.001F)), "wrong_backward in 2 at fc (grad)");
}

TEST(Parity, NoiseExcusesNothingThatTapesProve) {
  for (const std::string frozen : {"0.1", "0.2"}) {
    const Report report = audit_of("", [&frozen](const RunPlan& plan, Trace& trace) {
      off(2, kValue, 1.002F)(plan, trace);
      if (plan.jitter) scale_steps(trace, 1.001F);
      if (!plan.tape_from) return;
      const auto ops = [](const std::string& factor, int result) {
        return std::vector{op("mul", 5, {tensor(1, 1)}, {tensor(2, result)},
                              {{"other", factor, Setting::Type::Real}}),
                           probe(kValue, tensor(2, result))};
      };
      trace.tape = plan.role == Role::Reference ? Taping().step(2).run(ops("0.1", 2)).tape
                                                : Taping().step(2).replay(ops(frozen, 3)).tape;
    });
    EXPECT_EQ(gist(report), frozen == "0.1" ? "pass" : "frozen_scalar in 2 at fc (value)");
    if (report.findings.empty()) continue;
    const Json& row = report.findings[0].evidence.at("op_diff").at(0);
    EXPECT_EQ(row.at("eager").at("arguments").at("other"), "0.1");
    EXPECT_EQ(row.at("candidate").at("arguments").at("other"), "0.2");
  }
}

TEST(Parity, FreedMemoryIsAFaultBeforeAnythingDiffers) {
  for (const float factor : {1.0F, 2.0F}) {
    const Report report = audit_of(
        "", in_candidate([factor](Trace& trace) {
          trace.tape = Taping().replay({op("neg", 5, {tensor(1, 1)}, {tensor(2, 2)})}).tape;
          trace.tape.freed = {{.storage = 1, .op = 0, .step = 2}};
          scale(at(trace, 3, kValue), factor);
        }));
    EXPECT_EQ(gist(report), factor == 1 ? "freed_tensor in 2" : "freed_tensor in 3 at fc (value)");
  }
}

TEST(Parity, ScriptsWithOtherInputsSaySoBeforeTheirStartState) {
  const Change reseeded = in_candidate([](Trace& trace) {
    trace.facts.is_script = true;
    scale(trace.start[0], 2);
    scale_steps(trace, 2);
  });
  const Report report = audit_of("", reseeded);
  EXPECT_EQ(report.summary, "the runs were fed different inputs in step 0");
  EXPECT_EQ(gist(report), "different_inputs in 0 at fc (input); start_state in 0 at w (state)");
}

TEST(Parity, APatternMustMatchSomethingThatIsWatched) {
  EXPECT_EQ(gist(audit_of("probes: {match: fc, skip: true}", off(1, kValue))), "pass");
  EXPECT_THROW(audit_of("probes: {match: fx, skip: true}", off(1, kValue)), ConfigError);
}

}  // namespace
}  // namespace gradaudit::testing
