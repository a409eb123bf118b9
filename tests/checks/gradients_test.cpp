#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

TriedFunction function_claiming(double factor, double noise = 1e-4) {
  Derivative derivative{.position = 0, .floor = 0.002};
  for (const double step : {0.04, 0.02, 0.04, 0.02})
    derivative.trials[Direction::Random].push_back({factor, 1, noise, 0, step});
  return {.name = "Norm", .modules = {"fc"}, .derivatives = {derivative}};
}

Report audit_inquiries(const std::string& settings, const Change& change) {
  return audit_of(settings, [&change](const RunPlan& plan, Trace& trace) {
    if (plan.inquiry) change(plan, trace);
  });
}

Report audit_function(const TriedFunction& function, const std::string& more = "") {
  return audit_inquiries("check: gradients" + more, [&function](const RunPlan&, Trace& trace) {
    trace.answers.functions = {function};
  });
}

TEST(Gradients, ALoopWithoutDoubtsTakesOneRun) {
  int runs = 0;
  EXPECT_EQ(gist(audit_of("check: gradients", [&runs](const RunPlan&, Trace&) { ++runs; })),
            "pass");
  EXPECT_EQ(runs, 1);
}

TEST(Gradients, AWrongDerivativeIsFoundAtItsCaller) {
  const Report report = audit_function(function_claiming(1.02));
  EXPECT_EQ(gist(report), "wrong_derivative in 0 at fc (input_grad)");
  EXPECT_EQ(report.findings.at(0).evidence["argument"], 0);
  EXPECT_EQ(gist(audit_function(function_claiming(1.02),
                                ", allow: {cause: wrong_derivative, match: Norm}")),
            "pass");
}

TEST(Gradients, WhatCannotBeJudgedIsNamed) {
  const Report drowned = audit_function(function_claiming(1.02, 0.1));
  EXPECT_EQ(gist(drowned), "pass");
  EXPECT_TRUE(has(gaps(drowned), "input 0 of Norm"));
  EXPECT_TRUE(drowned.coverage.derivatives.empty());
  EXPECT_EQ(audit_function(function_claiming(1)).coverage.derivatives.size(), 1);
}

TEST(Gradients, ACompiledRegionIsWrongOnlyIfItIsRightWithoutInductor) {
  const auto audited = [](double without_inductor) {
    return audit_inquiries("check: gradients", [=](const RunPlan& plan, Trace& trace) {
      if (plan.stage == Stage::None) return;
      trace.facts.compilation.graphs = 1;
      trace.answers.functions = {function_claiming(plan.stage ? without_inductor : 2)};
      trace.answers.functions[0].is_compiled = true;
    });
  };
  EXPECT_EQ(audited(1).findings.at(0).evidence["stage"], "inductor");
  EXPECT_EQ(gist(audited(2)), "pass");
  EXPECT_TRUE(has(gaps(audited(2)), "also without Inductor"));
}

TEST(Gradients, OfManyWritesOnlyOneThatChangesAGradientCounts) {
  const auto audited = [](const std::string& guilty) {
    return audit_inquiries("check: gradients", [&guilty](const RunPlan& plan, Trace& trace) {
      for (const char* key : {"a", "b", "c", "d", "e"}) {
        if (plan.inquiry->notes_mutations)
          trace.answers.mutations.push_back({.key = key, .step = 1, .site = key});
      }
      if (plan.inquiry->protect.contains(guilty)) scale(at(trace, 1, {"w", Kind::ParamGrad}), 2);
    });
  };
  for (const char* key : {"a", "c", "e"})
    EXPECT_EQ(gist(audited(key)), concat("saved_tensor_changed in 1 at ", key, " (value)"));
  EXPECT_EQ(gist(audited("none")), "pass");
}

TEST(Gradients, AnUpdateIsLostOnlyIfNoStepKeepsHalfOfIt) {
  const auto audited = [](double later_share, double later_rate) {
    return gist(audit_inquiries("check: gradients", [=](const RunPlan&, Trace& trace) {
      trace.answers.updates = {{"w", 0, 0.1, 1e-3}, {"w", 1, later_share, later_rate}};
    }));
  };
  EXPECT_EQ(audited(0.2, 1e-3), "update_lost in 1 at w (state)");
  EXPECT_EQ(audited(0.6, 1e-3), "pass");
  EXPECT_EQ(audited(0.2, 2e-3), "pass");
}

TEST(Gradients, ALoopThatRefusesTheHooksIsAGapBesideParity) {
  const Change refuses = [](const RunPlan& plan, Trace& trace) {
    if (plan.inquiry->notes_mutations) trace.facts.failure = Failure{.message = "it raised"};
  };
  EXPECT_TRUE(is_inconclusive(audit_inquiries("check: gradients", refuses), "it raised"));
  const Report both = audit_inquiries("check: [parity, gradients]", refuses);
  EXPECT_EQ(gist(both), "pass");
  EXPECT_TRUE(has(gaps(both), "it raised"));
}

}  // namespace
}  // namespace gradaudit::testing
