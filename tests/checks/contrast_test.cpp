// The two checks that keep an idle audit from passing: activity and contrast.
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

Change in_both(std::function<void(Trace&)> change) {
  return [change = std::move(change)](const RunPlan&, Trace& trace) { change(trace); };
}

// The runs agree, and differ only in what they say of themselves.
Report audit_facts(const Facts& candidate, const Facts& reference = {}, Loops loops = {}) {
  const auto change = [&](const RunPlan& plan, Trace& trace) {
    trace.facts = plan.role == Role::Reference ? reference : candidate;
    trace.facts.watched = true;
  };
  return audit_of("", change, loops);
}

const Compilation kCompiled{.graphs = 1, .graphs_run = 1};

TEST(Activity, AnAuditThatSawNoWorkIsInconclusive) {
  const auto each_record = [](void (*change)(Record&)) {
    return in_both([change](Trace& trace) {
      for (Step& step : trace.steps) std::ranges::for_each(step.records, change);
    });
  };
  const std::vector<std::pair<Change, std::string>> cases = {
      {in_both([](Trace& trace) { trace.steps.clear(); }), "no step ran"},
      {in_candidate([](Trace& trace) { trace.steps.pop_back(); }),
       "the reference 4 steps and the candidate 3"},
      {in_candidate([](Trace& trace) { trace.facts.watched = false; }), "nothing was watched"},
      {in_both([](Trace& trace) { trace.steps = {{0}, {1}}; }), "no tensor was seen in both runs"},
      {each_record([](Record& one) { scale(one, is_gradient(one.site.kind) ? NAN : 1); }),
       "every compared gradient is all NaN"},
      {in_both([](Trace& trace) {
         for (Step& step : trace.steps) step.records = trace.start;
       }),
       "nothing that is watched ran"}};
  for (const auto& [change, reason] : cases) {
    EXPECT_TRUE(is_inconclusive(audit_of("", change), reason)) << reason;
  }
}

TEST(Activity, ACapturedFunctionsResultAloneIsNoWork) {
  const auto audited = [](const std::string& result) {
    return audit_of("probes: {match: fc, kinds: [input, value]}",
                    in_both([&result](Trace& trace) { trace.facts.results = {result}; }));
  };
  EXPECT_TRUE(is_inconclusive(audited("fc"), "nothing that is watched ran"));
  EXPECT_EQ(gist(audited("step")), "pass");
}

TEST(Activity, AToleranceThatWouldPassADoubledGradientIsInconclusive) {
  const Change rounds = in_candidate([](Trace& trace) { scale_steps(trace, 1.001F); });
  EXPECT_TRUE(is_inconclusive(audit_of("tolerance: {relative: 1}", rounds), "the sensitivity is"));
  EXPECT_EQ(gist(audit_of("tolerance: {relative: 0.9}", rounds)), "pass");
}

TEST(Contrast, EagerAgainstItselfIsInconclusive) {
  const Facts eager{.backend = "eager"};
  const Facts asks{.backend = "eager", .asked_role = true};
  EXPECT_TRUE(is_inconclusive(audit_facts(eager, eager), "nothing sets the two runs apart"));
  EXPECT_EQ(gist(audit_facts(eager, eager, kTwoLoops)), "pass");
  EXPECT_EQ(gist(audit_facts(asks, asks)), "pass");
}

TEST(Contrast, SomeGraphMustBeReplayedTwiceInTheCandidateAlone) {
  const Facts twice{.backend = "replay", .replays = {2}};
  EXPECT_TRUE(is_inconclusive(audit_facts({.backend = "replay"}), "nothing was captured"));
  EXPECT_TRUE(is_inconclusive(audit_facts({.backend = "replay", .replays = {1, 1}}),
                              "no graph was replayed twice"));
  EXPECT_TRUE(is_inconclusive(audit_facts(twice, twice), "the reference run replayed"));
  const Report report = audit_facts({.backend = "replay", .replays = {2, 1, 0}});
  EXPECT_EQ(gist(report), "pass");
  EXPECT_TRUE(has(gaps(report), "2 of the loop's 3 graphs"));
}

TEST(Contrast, OneReplayedFunctionDoesNotVouchForAnother) {
  const auto beside = [](const Calls& calls) {
    return audit_facts({.backend = "replay",
                        .replays = {2, calls.replays},
                        .functions = {{"step", {4, 2}}, {"other", calls}},
                        .captures = true});
  };
  for (const Calls& calls : {Calls{}, Calls{2, 0}, Calls{3, 1}, Calls{1, 1, 5}}) {
    EXPECT_TRUE(is_inconclusive(beside(calls), "the graph of other was not replayed twice"));
  }
  EXPECT_EQ(gist(beside({4, 2})), "pass");
  EXPECT_EQ(gist(beside({0, 0, 5})), "pass");
  EXPECT_EQ(gaps(beside({0, 0, 5})), "replayed only outside the compared steps: other");
  const Report captured_again = beside({3, 1, 0, "step"});
  EXPECT_EQ(gist(captured_again), "pass");
  EXPECT_TRUE(has(gaps(captured_again), "further graphs of a function"));
}

TEST(Contrast, CompiledCodeMustRunInAComparedStepOfTheCandidateAlone) {
  // Through run.capture, and by the loop itself.
  for (Facts facts : {Facts{.backend = "compile", .captures = true}, Facts{.backend = "replay"}}) {
    facts.compilation = {.graphs = 1};
    EXPECT_TRUE(is_inconclusive(audit_facts(facts), "no compiled code ran"));
    facts.compilation = kCompiled;
    EXPECT_EQ(gist(audit_facts(facts)), "pass");
    EXPECT_TRUE(is_inconclusive(audit_facts(facts, facts), "the reference run was compiled too"));
  }
}

TEST(Contrast, TheReportNamesWhatRan) {
  const std::vector<std::pair<Facts, std::string>> cases = {
      {{.backend = "replay", .replays = {2}, .captures = true}, "replay"},
      {{.backend = "replay", .replays = {2}}, "cuda_graph"},
      {{.backend = "replay", .compilation = kCompiled}, "compile"},
      {{.backend = "reduce-overhead", .compilation = kCompiled}, "reduce-overhead"},
      {{.backend = "eager", .captures = true}, "eager"},
      {{.backend = "cuda_graph"}, "eager"}};
  for (const auto& [facts, name] : cases) {
    const Report report = audit_facts(facts);
    EXPECT_EQ(report.backend, name);
    EXPECT_EQ(report.title, "eager vs " + name);
  }
}

}  // namespace
}  // namespace gradaudit::testing
