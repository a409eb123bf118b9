#include <gtest/gtest.h>

#include "checks/audit.h"
#include "checks/runs/stored.h"
#include "tests/records.h"

namespace gradaudit::testing {
namespace {

// Three steps of a script. In the candidate, each is a replay.
Trace script(int graph) {
  Trace trace;
  trace.facts = {.backend = "eager", .is_script = true, .watched = true, .names = {"fc", "w"}};
  for (int step = 0; step < 3; ++step) {
    trace.steps.push_back({step,
                           {record("fc", Kind::Input, normal(9, step)),
                            record("fc", Kind::Value, normal(9, step + 10)),
                            record("w", Kind::State, normal(9, step + 20))},
                           Update{{{"lr", "0.1"}}, std::nullopt, graph != 0}});
    for (Record& made : std::span(trace.steps.back().records).first(2)) made.graph = graph;
  }
  return trace;
}

std::optional<Cause> cause_of(const Trace& reference, const Trace& candidate) {
  return audit({}, stored_runs(reference, candidate), {true, true}).findings.at(0).cause;
}

TEST(FromRecords, AnInputThatRepeatsIsStaleOnlyInAGraph) {
  for (const int graph : {0, 1}) {
    Trace candidate = script(graph);
    candidate.steps[2].records[0] = candidate.steps[1].records[0];
    candidate.steps[2].records[1] = candidate.steps[1].records[1];
    EXPECT_EQ(cause_of(script(0), candidate), graph ? Cause::StaleInput : Cause::DifferentInputs);
  }
}

TEST(FromRecords, ASettingThatAReplayKeepsIsFrozen) {
  Trace reference = script(0);
  reference.steps[2].records[2] = record("w", Kind::State, normal(9, 99));
  EXPECT_EQ(cause_of(reference, script(1)), Cause::WrongUpdate);
  reference.steps[2].update = Update{{{"lr", "0.01"}}};
  EXPECT_EQ(cause_of(reference, script(1)), Cause::FrozenScalar);
  EXPECT_EQ(cause_of(reference, script(0)), Cause::WrongUpdate);
}

TEST(FromRecords, AModuleThatOnlyEagerStartsToRunIsAFrozenBranch) {
  Trace reference = script(0);
  std::vector<Record>& records = reference.steps[2].records;
  records[1] = record("fc", Kind::Value, normal(9, 99));
  records.insert(records.begin() + 1, record("extra", Kind::Value, normal(9, 98)));
  EXPECT_EQ(cause_of(reference, script(1)), Cause::FrozenBranch);
  EXPECT_EQ(cause_of(reference, script(0)), Cause::WrongForward);
}

}  // namespace
}  // namespace gradaudit::testing
