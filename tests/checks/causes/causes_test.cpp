// Each rule, reached by the walk, so that the order of the rules counts too.
#include "checks/causes/causes.h"

#include "checks/explain/walk.h"
#include "tests/tapes.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

using Type = Setting::Type;

constexpr const char* kNoCause = "no cause";

// "frozen_scalar at 5: " and the message, for a fault in step 1.
std::string walked(const Taping& eager, const Taping& candidate, const Site& site = kValue,
                   bool is_absent = false) {
  const Record seen{{.site = site}};
  const Outcome fault{{&seen, is_absent ? nullptr : &seen},
                      {is_absent ? Mismatch::OnlyInReference : Mismatch::Values},
                      1};
  const Diagnosis found = walk_back(fault, 0, 0, eager.tape, candidate.tape).value_or(Diagnosis{});
  if (!found.cause) return kNoCause;
  return concat(name_of(*found.cause), " at ", found.source.value_or(Source{}).line, ": ",
                found.message);
}

std::string without_gradient(const Taping& eager, const Taping& candidate) {
  return walked(eager, candidate, kFinalGrad, true);
}

Op seen(const Use& use) {
  return probe(kValue, use);
}

// An op, and the probe of its result.
std::vector<Op> probed(const Op& one) {
  return {one, seen(one.outputs.at(0))};
}

// Line 5 makes storage 2 of `input`.
std::vector<Op> mul(const Use& input, int result, std::vector<Setting> settings = {}) {
  return probed(op("mul", 5, {input}, {tensor(2, result)}, std::move(settings)));
}

const Use kX = tensor(1, 1);

TEST(FrozenScalar, ANumberThatOnlyAGraphKeeps) {
  const Taping eager = Taping().run(mul(kX, 2, {{"other", "0.5", Type::Real}}));
  const std::vector<Op> ops = mul(kX, 3, {{"other", "0.1", Type::Real}});
  EXPECT_EQ(walked(eager, Taping().replay(ops)),
            "frozen_scalar at 5: aten.mul replays other=0.1; eager now passes 0.5");
  EXPECT_EQ(walked(eager, Taping().run(ops)), kNoCause);
}

// The graph is captured in step 1. Its first replay comes before `ops`, or in step 2.
Taping capturing(const std::vector<Op>& graph, const std::vector<Op>& ops, bool replays_first) {
  Taping made;
  made.replay(graph);
  const Event replay = made.tape.events.back();
  if (!replays_first) made.tape.events.pop_back();
  made.run(ops);
  if (!replays_first) made.tape.events.emplace_back(replay).step = 2;
  return made;
}

TEST(NotReplayed, AResultThatIsReadBeforeTheFirstReplay) {
  const Op sum = op("sum", 3, {kX}, {tensor(7, 5)});
  const Taping eager = Taping().run({sum}).run(mul(tensor(7, 5), 2));
  EXPECT_TRUE(walked(eager, capturing({sum}, mul(tensor(7, 6), 3), false))
                  .starts_with("not_replayed at 5"));
  EXPECT_FALSE(
      walked(eager, capturing({sum}, mul(tensor(7, 6), 3), true)).starts_with("not_replayed"));
}

TEST(NotReplayed, AStepThatOnlyCaptures) {
  const Op update = op("add_", 4, {kX}, {into(tensor(1, 2))});
  const Taping eager = Taping().run({update});
  EXPECT_TRUE(
      without_gradient(eager, capturing({update}, {}, false)).starts_with("not_replayed at 4"));
  EXPECT_EQ(without_gradient(eager, capturing({update}, {update}, false)), kNoCause);
}

TEST(FrozenScalar, IsFoundBehindLaterOpsAndCopies) {
  const auto ops = [](const std::string& factor, int content, bool copies) {
    std::vector made{op("mul", 5, {kX}, {tensor(2, content)}, {{"other", factor, Type::Real}})};
    if (copies) made.push_back(op("clone", 6, {tensor(2, content)}, {tensor(3, content)}));
    made.push_back(op("add", 7, {kX, tensor(copies ? 3 : 2, content)}, {tensor(4, content + 10)}));
    made.push_back(seen(tensor(4, content + 10)));
    return made;
  };
  EXPECT_TRUE(has(walked(Taping().run(ops("0.5", 2, false)), Taping().replay(ops("0.1", 3, true))),
                  "frozen_scalar at 5"));
}

TEST(FrozenScalar, AnIndexThatIsReadOrWritten) {
  const auto slice = [](int start) {
    return with(&Op::is_view, op("slice", 4, {tensor(1, 1, 8)}, {tensor(1, start, 4, start)},
                                 {{"start", concat(start), Type::Whole}}));
  };
  const auto store = [&slice](int start) {
    return std::vector{slice(start), op("copy_", 5, {tensor(2, 2)}, {into(tensor(1, 2, 4, start))}),
                       seen(tensor(1, 10 + start, 8))};
  };
  const std::string frozen = "frozen_scalar at 4: aten.slice replays start=0; eager now passes 4";
  EXPECT_EQ(walked(Taping().run(probed(slice(4))), Taping().replay(probed(slice(0)))), frozen);
  EXPECT_EQ(walked(Taping().run(store(4)), Taping().replay(store(0))), frozen);
  EXPECT_EQ(walked(Taping().run(store(4)), Taping().run(store(0))), kNoCause);
}

TEST(FrozenScalar, ATensorThatTheHostMakes) {
  const auto made = [](int content) {
    return probed(op("lift_fresh", 5, {}, {tensor(2, content)}));
  };
  EXPECT_TRUE(has(walked(Taping().run(made(1)), Taping().replay(made(2))),
                  "frozen_scalar at 5: the graph replays the float32 [4] that the host made"));
  EXPECT_EQ(walked(Taping().run(made(1)), Taping().run(made(2))), kNoCause);
}

TEST(FrozenScalar, AScalarTensorOnTheHost) {
  const auto audited = [](bool is_on_host) {
    const auto ops = [=](int content) {
      return mul({.storage = 1, .on_host = is_on_host, .slot = content}, content + 10);
    };
    return walked(Taping().run(ops(1)), Taping().replay(ops(2)));
  };
  EXPECT_TRUE(has(audited(true), "frozen_scalar at 5: aten.mul took the CPU tensor self by value"));
  EXPECT_EQ(audited(false), kNoCause);
}

TEST(FrozenScalar, TheNoteListsNumbersThatAScheduleMightChange) {
  Taping taping;
  taping.run(mul(kX, 2, {{"other", "0.7", Type::Real}}));
  taping.replay(
      mul(kX, 2, {{"eps", "1e-8", Type::Real}, {"a", "1.0", Type::Real}, {"b", "2", Type::Whole}}));
  EXPECT_FALSE(causes::frozen_numbers_note(taping.tape));
  Op update = op("add_", 9, {}, {}, {{"alpha", "-0.1", Type::Real}});
  update.origin = "torch/optim/sgd.py:1";
  const Op scaling = op("mul", 5, {}, {}, {{"other", "0.5", Type::Real}});
  taping.replay({scaling, with(&Op::in_backward, scaling), update}, 1);
  const Finding note = causes::frozen_numbers_note(taping.tape).value_or(Finding{});
  EXPECT_TRUE(note.message.ends_with(": aten.add_ alpha=-0.1, aten.mul other=0.5")) << note.message;
}

TEST(FrozenBranch, AFlagOrAMode) {
  EXPECT_TRUE(has(walked(Taping().run(mul(kX, 2, {{"train", "False"}})),
                         Taping().replay(mul(kX, 3, {{"train", "True"}}))),
                  "frozen_branch at 5: aten.mul replays train=True"));
  const auto dropout = [](const std::string& rate, int content) {
    return probed(with(&Op::is_random,
                       op("dropout", 5, {kX}, {tensor(2, content)}, {{"p", rate, Type::Real}})));
  };
  const auto audited = [&dropout](bool is_training) {
    Taping graph;
    graph.bind({.flags = {{"model.training", true}}}, {.flags = {{"model.training", is_training}}});
    return walked(Taping().run(dropout("0.0", 2)), graph.replay(dropout("0.1", 3)));
  };
  EXPECT_EQ(audited(false),
            "frozen_branch at 5: aten.dropout replays p=0.1; eager now passes 0.0, since "
            "model.training was True at the capture and is False now");
  EXPECT_TRUE(has(audited(true), "frozen_scalar at 5"));
}

TEST(FrozenBranch, AnOpThatOnlyOneRunHas) {
  const std::vector<Op> plain = mul(kX, 2);
  const Op clamp = op("clamp", 6, {tensor(2, 2)}, {tensor(3, 3)});
  const std::vector clamped{plain[0], clamp, seen(tensor(3, 3))};
  EXPECT_EQ(walked(Taping().run(clamped), Taping().replay(plain)),
            "frozen_branch at 6: eager now runs aten.clamp here, and the graph does not");
  EXPECT_EQ(walked(Taping().run(plain), Taping().replay(clamped)),
            "frozen_branch at 6: the graph replays aten.clamp here, and eager no longer runs it");
  EXPECT_EQ(walked(Taping().run(clamped), Taping().run(plain)), kNoCause);
  EXPECT_EQ(walked(Taping().run({plain[0], with(&Op::in_hook, clamp), clamped[2]}),
                   Taping().replay(plain)),
            "uncaptured_work at 6: eager runs aten.clamp in a hook, and a replay calls no hooks");
}

TEST(FrozenBranch, AnotherOp) {
  const Taping eager = Taping().run(probed(op("relu", 7, {kX}, {tensor(2, 3)})));
  EXPECT_TRUE(has(walked(eager, Taping().replay(mul(kX, 2))),
                  "frozen_branch at 7: eager now runs aten.relu"));
  EXPECT_EQ(walked(eager, Taping().run(mul(kX, 2))), kNoCause);
}

TEST(FrozenBranch, AnotherParameter) {
  const std::vector state{probe({"a", Kind::State}, kX), probe({"b", Kind::State}, tensor(3, 3))};
  Taping eager = Taping().run(mul(kX, 2));
  Taping graph = Taping().replay(mul(tensor(3, 3), 4));
  EXPECT_EQ(walked(eager, graph), kNoCause);
  EXPECT_EQ(walked(eager.run(state), graph.run(state)),
            "frozen_branch at 5: eager's aten.mul now reads a, and the graph's reads b");
}

TEST(FrozenBranch, AParameterThatWasUnfrozenOrIsNowUsed) {
  const std::vector state{probe(kState, kX)};
  const Taping eager = Taping().run(mul(kX, 2)).run(state);
  const auto graph = [&state](const Use& input, bool required_grad) {
    return Taping()
        .bind({.flags = {{"w.requires_grad", required_grad}}},
              {.flags = {{"w.requires_grad", true}}})
        .replay(mul(input, 2))
        .run(state);
  };
  EXPECT_TRUE(has(without_gradient(eager, graph(kX, false)),
                  "frozen_branch at 5: w.requires_grad was False at the capture and is True now"));
  EXPECT_EQ(without_gradient(eager, graph(tensor(3, 3), true)),
            "frozen_branch at 5: eager now uses w, and the graph does not");
  EXPECT_EQ(without_gradient(eager, graph(kX, true)), kNoCause);
}

TEST(Randomness, DrawsThatRepeatOrAreNotEagers) {
  const auto audited = [](int first, bool is_random) {
    const auto draw = [=](int content) {
      return probed(with(&Op::is_random, op("rand", 5, {}, {tensor(2, content)}), is_random));
    };
    return walked(Taping().run(draw(1)),
                  Taping().step(0).replay(draw(first)).step(1).replay(draw(2)));
  };
  EXPECT_EQ(audited(2, true), "randomness at 5: aten.rand draws the same numbers on every replay");
  EXPECT_TRUE(has(audited(3, true), "randomness at 5: aten.rand has eager's inputs and arguments"));
  EXPECT_EQ(audited(2, false), kNoCause);
}

TEST(StaleInput, ABufferThatNothingRefreshes) {
  const Taping eager = Taping().run({op("stack", 3, {}, {tensor(3, 3)})}).run(mul(tensor(3, 3), 4));
  const Taping graph = Taping().step(0).replay(mul(kX, 2)).step(1);
  EXPECT_TRUE(has(walked(eager, Taping(graph).replay(mul(kX, 2))),
                  "stale_input at 5: the graph reads a float32 [4] that nothing has refreshed"));
  // Refreshed with other data, by an op or outside ATen.
  const Op refresh = op("stack", 3, {}, {into(tensor(1, 5))});
  EXPECT_EQ(walked(eager, Taping(graph).run({refresh}).replay(mul(tensor(1, 5), 6))), kNoCause);
  EXPECT_FALSE(has(walked(eager, Taping(graph).replay(mul(tensor(1, 5), 6))), "stale_input"));
}

TEST(PinnedMemory, IsStaleOrRewrittenTooSoon) {
  const auto fill = [](int line, int content) {
    return std::vector{op("fill_", line, {}, {into(on_host(tensor(1, content)))})};
  };
  const auto upload = [](int sent, int arrived) {
    return probed(op("copy_", 5, {on_host(tensor(1, sent))}, {into(tensor(2, arrived))}));
  };
  const Taping eager = Taping().run(fill(4, 2)).run(upload(2, 2));
  EXPECT_EQ(walked(eager, Taping().replay(upload(1, 1))),
            "stale_input at 5: the graph copies from a host buffer that nothing has refreshed");
  Taping racing = Taping().run(fill(4, 2)).replay(upload(2, 3));
  EXPECT_EQ(walked(eager, racing), kNoCause);
  EXPECT_TRUE(has(walked(eager, racing.run(fill(8, 3))),
                  "overwritten_buffer at 8: the host rewrites a pinned buffer"));
}

TEST(FreedTensor, AConstantThatWasOverwritten) {
  const Taping eager = Taping().run(mul(kX, 2));
  Taping graph = Taping().replay(mul(tensor(1, 3), 4));
  EXPECT_EQ(walked(eager, graph), kNoCause);
  graph.tape.freed = {{.storage = 1, .op = 0, .step = 1}};
  EXPECT_TRUE(has(walked(eager, graph),
                  "freed_tensor at 5: the graph's aten.mul reads a float32 [4] that was freed"));
}

TEST(ReboundTensor, ANameThatPointsElsewhereThanTheGraphReads) {
  const Taping eager = Taping().run(mul(tensor(3, 3), 4));
  const auto graph = [](StorageId now) {
    return Taping()
        .bind({{{"w", 1}}}, {{{"w", now}}})
        .run({op("clone", 9, {}, {tensor(3, 3)})})
        .replay(mul(kX, 2));
  };
  const std::string rebound =
      "rebound_tensor at 9: w is now another tensor, and the graph's aten.mul still uses the one "
      "of the capture";
  EXPECT_EQ(walked(eager, graph(3)), rebound);
  EXPECT_EQ(walked(eager, graph(1)), kNoCause);
  EXPECT_EQ(without_gradient(eager, graph(3)), rebound);
  EXPECT_EQ(without_gradient(eager, graph(1)), kNoCause);
}

TEST(ReboundTensor, AGradThatPointsElsewhereThanTheGraphWrites) {
  const Taping eager = Taping().run(mul(kX, 2));
  const auto graph = [](const Bindings& now) {
    return Taping().bind({{{"w.grad", 2}}}, now).replay({mul(kX, 2)[0]});
  };
  EXPECT_TRUE(has(walked(eager, graph({{{"w.grad", 3}}}).run({seen(tensor(3, 3))})),
                  "rebound_tensor at 5: w.grad is now another tensor"));
  Taping dropped = graph({});
  dropped.tape.released[2] = {"train.py", 9};
  EXPECT_TRUE(has(without_gradient(eager, dropped), "rebound_tensor at 9: w.grad is now None"));
  EXPECT_EQ(without_gradient(eager, graph({{{"w.grad", 2}}})), kNoCause);
}

TEST(ReboundTensor, StateThatEachCallMakesForTheNext) {
  const Taping eager = Taping()
                           .step(0)
                           .run(mul(kX, 2))
                           .step(1)
                           .run(probed(op("mul", 5, {tensor(2, 2)}, {tensor(3, 3)})));
  EXPECT_TRUE(has(walked(eager, Taping().step(0).replay(mul(kX, 2)).step(1).replay(mul(kX, 2))),
                  "rebound_tensor at 5: each call makes a new float32 [4] with aten.mul"));
}

TEST(ReboundTensor, AnArgumentWhoseStaticCopyIsUpdated) {
  const auto update = [](StorageId storage) {
    return op("add_", 5, {tensor(storage, 1)}, {into(tensor(storage, 2))});
  };
  const auto copied_to = [&update](StorageId storage) {
    Taping graph = Taping().run({op("copy_", 4, {kX}, {into(tensor(storage, 1))})});
    return walked(Taping().run(probed(update(1))), graph.replay({update(3)}).run({seen(kX)}));
  };
  EXPECT_TRUE(has(copied_to(3), "rebound_tensor at 5: aten.add_ updates an argument in place"));
  EXPECT_EQ(copied_to(4), kNoCause);
}

TEST(OverwrittenBuffer, AResultThatIsReadAfterTheNextReplay) {
  const auto call = [](StorageId storage, int content) {
    return std::vector{op("mul", 5, {}, {tensor(storage, content)})};
  };
  const Taping eager = Taping().run(call(2, 2)).run(call(3, 3)).run({seen(tensor(2, 2))});
  const auto graph = [&call](int first) {
    return Taping().replay(call(2, first)).replay(call(2, 3)).run({seen(tensor(2, 3))});
  };
  EXPECT_TRUE(has(walked(eager, graph(2)),
                  "overwritten_buffer at 99: a float32 [4] is read after a later replay"));
  EXPECT_EQ(walked(eager, graph(4)), kNoCause);
}

TEST(OverwrittenBuffer, AResultThatChangesWhileAnotherGraphReplays) {
  const Taping eager = Taping().run(mul(kX, 2));
  const std::vector read{seen(tensor(2, 3))};
  Taping graphs = Taping().replay({mul(kX, 2)[0]});
  EXPECT_EQ(walked(eager, Taping(graphs).run(read)), kNoCause);
  graphs.replay({op("neg", 6, {}, {tensor(3, 3)})}, 1).run(read);
  EXPECT_TRUE(has(walked(eager, graphs),
                  "overwritten_buffer at 99: a float32 [4] from graph 1 changed while graph 2"));
}

TEST(UncapturedWork, AnOpThatEscapedTheCapture) {
  const Op count = op("add_", 5, {kX}, {into(tensor(1, 2))});
  const auto audited = [&count](bool escaped) {
    Taping graph = Taping().step(0).run({with(&Op::escaped, count, escaped)});
    return walked(Taping().run(probed(count)), graph.step(1).replay({seen(kX)}));
  };
  EXPECT_TRUE(has(audited(true), "uncaptured_work at 5: aten.add_ ran once, during the capture"));
  EXPECT_TRUE(has(audited(false), "frozen_branch at 5"));
}

TEST(UncapturedWork, AWriteOutsideAten) {
  const Taping eager = Taping().run({mul(kX, 2)[0], seen(tensor(2, 3))});
  EXPECT_TRUE(has(walked(eager, Taping().replay(mul(kX, 2))),
                  "uncaptured_work at 99: in eager, something that is no ATen op writes"));
  EXPECT_EQ(walked(eager, Taping().run(mul(kX, 2))), kNoCause);
}

TEST(UncapturedWork, APythonNumberThatStandsStill) {
  const auto read = [](StorageId storage, int content) {
    const Use number = tensor(storage, content);
    return std::vector{op("lift_fresh", 5, {}, {number}), probe(kState, number)};
  };
  const auto audited = [&read](int before) {
    Taping graph = Taping().step(0).run(read(3, before)).step(1).replay(mul(kX, 2));
    return walked(Taping().run(read(4, 2)), graph.run(read(4, 1)), kState);
  };
  EXPECT_TRUE(has(audited(1), "uncaptured_work at 0: w is a Python number that eager advances"));
  EXPECT_EQ(audited(0), kNoCause);
}

TEST(Nondeterministic, AReadThatMissesAnotherStreamsWrite) {
  const Taping eager = Taping().run(mul(kX, 2));
  std::vector ops{mul(kX, 2)[0], seen(tensor(2, 3))};
  EXPECT_EQ(walked(eager, Taping().replay(ops)), kNoCause);
  ops[0].stream = 7;
  EXPECT_TRUE(has(walked(eager, Taping().replay(ops)),
                  "nondeterministic at 5: aten.mul writes the right float32 [4] on one stream"));
}

}  // namespace
}  // namespace gradaudit::testing
