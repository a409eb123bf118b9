#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

struct Compiled {
  std::set<std::string> backends;
  std::optional<Stage> wrong_from;  // If absent, only the user's own settings have the fault.
  bool replays = false;
  std::optional<Stage> raises_at;
};

Finding finding_of(const Compiled& loop) {
  const Report report = audit_of("tolerance: exact", [&loop](const RunPlan& plan, Trace& trace) {
    trace.facts.backend = "compile";
    if (plan.role == Role::Reference) return;
    trace.facts.compilation = {.graphs = 1, .graphs_run = 1, .backends = loop.backends};
    if (!loop.replays) trace.facts.replays.clear();
    if (!plan.stage || (loop.wrong_from && plan.stage >= loop.wrong_from)) {
      scale(at(trace, 1, kGrad), 2);
    }
    if (plan.stage == Stage::AotAutograd) trace.facts.nodes_before[kGrad] = {{"mul", "sum"}};
    if (plan.stage && plan.stage == loop.raises_at) {
      trace.steps.clear();
      trace.facts.failure = {.message = "it raised"};
    }
  });
  return report.findings.at(0);
}

TEST(Stages, TheFirstThatHasTheFaultIsNamed) {
  const std::vector<std::pair<Compiled, Json>> cases = {
      {{{"inductor"}, Stage::None}, nullptr},
      {{{"inductor"}, Stage::Dynamo}, "dynamo"},
      {{{"inductor"}, Stage::AotAutograd}, "aot_autograd"},
      {{{"inductor"}, Stage::Inductor}, "inductor"},
      {{{"inductor"}}, "inductor"},
      {{{"inductor"}, Stage::Inductor, true}, "inductor"},
      {{{"inductor"}, {}, true}, "cuda_graphs"},
      {{{"inductor"}, Stage::None, true}, "cuda_graphs"},
      {{{"eager"}}, "dynamo"},
      {{{"aot_eager"}}, "aot_autograd"},
      // What Inductor would make of code that it never compiled says nothing.
      {{{"aot_eager"}, Stage::Inductor, true}, "cuda_graphs"},
      {{{"custom"}, Stage::Inductor}, "backend"},
      {{{"custom"}}, "backend"},
      {{{"custom", "inductor"}}, "backend"},
      {{{"custom"}, Stage::Dynamo}, "dynamo"}};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(finding_of(cases[i].first).evidence.at("stage"), cases[i].second) << i;
  }
}

TEST(Stages, NoneIsNamedIfTheRunBeforeItRaised) {
  Compiled loop{{"inductor"}, Stage::Inductor, false, Stage::AotAutograd};
  EXPECT_FALSE(finding_of(loop).evidence.contains("stage"));
  loop.raises_at = Stage::Dynamo;
  EXPECT_EQ(finding_of(loop).evidence.at("stage"), "inductor");
}

TEST(Stages, TheAtenNodesOfTheSiteAreListed) {
  for (const Stage stage : {Stage::Dynamo, Stage::Inductor}) {
    EXPECT_EQ(finding_of({{"inductor"}, stage}).evidence.at("aten_nodes").dump(),
              R"(["mul","sum"])");
  }
}

TEST(Compilation, IsReportedAsItWasWithoutProbes) {
  for (const int unprobed : {0, 1}) {
    const Report report = audit_of("", [unprobed](const RunPlan& plan, Trace& trace) {
      if (plan.role == Role::Reference) return;
      trace.facts.compilation = {
          .graphs = 1, .graph_breaks = plan.role == Role::Bare ? unprobed : 2, .graphs_run = 1};
    });
    EXPECT_EQ(report.coverage.compilation.graph_breaks, unprobed);
    EXPECT_EQ(messages(report.notes).starts_with("only with probes did the compiler break"),
              unprobed == 0);
  }
}

}  // namespace
}  // namespace gradaudit::testing
