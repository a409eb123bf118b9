#include <array>

#include "tests/tapes.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

constexpr int kParts = 3;
constexpr std::size_t kSize = 512;
constexpr std::size_t kRows = 16;

// Before the backward of one micro-batch, `.grad` is multiplied by `factor`.
struct Touch {
  std::string name;
  int step = 0;
  int part = 0;
  float factor = 0;
};

// A loop of three micro-batches. By default it is right.
struct Split {
  std::array<float, kParts> weights{1, 1, 1};
  std::vector<Touch> touches;
  int parts = kParts;    // How many of them it runs.
  bool aliased = false;  // Each backward writes into `.grad` before it is added there.
  unsigned seed = 0;     // With another, no weights make up the whole batch's gradient.
};

Floats plus(Floats one, const Floats& other) {
  std::ranges::transform(one, other, one.begin(), std::plus<>());
  return one;
}

Floats share(const std::string& name, int step, int part, unsigned seed = 0) {
  return normal(kSize, seed + 100 * name[0] + 10 * step + part);
}

void add_pass(Step& step, int first_part, int parts) {
  Floats rows;
  for (int part = first_part; part < first_part + parts; ++part) {
    std::ranges::copy(normal(kRows, 10 * step.index + part), std::back_inserter(rows));
  }
  for (const Kind kind : {Kind::Input, Kind::Value, Kind::Grad}) {
    step.records.push_back(record("fc", kind, rows));
    step.records.back().requires_grad = kind == Kind::Value;
  }
}

void add_backward(Step& step, const std::string& name, const Floats& added, const Floats& sum) {
  step.records.push_back(record(name, Kind::ParamGrad, added));
  step.records.push_back(record(name, Kind::AccumulatedGrad, sum));
}

using Gradients = std::map<std::string, Floats>;

void add_update(Step& step, const Gradients& gradients) {
  for (const Kind kind : {Kind::FinalGrad, Kind::State, Kind::SurvivingGrad}) {
    for (const auto& [name, sum] : gradients) step.records.push_back(record(name, kind, sum, true));
  }
}

void take_whole(Trace& trace) {
  for (Step& step : trace.steps) {
    step.records.clear();
    add_pass(step, 0, kParts);
    Gradients sums{{"v", Floats(kSize)}, {"w", Floats(kSize)}};
    for (auto& [name, sum] : sums) {
      for (int part = 0; part < kParts; ++part) sum = plus(sum, share(name, step.index, part));
      add_backward(step, name, sum, sum);
    }
    add_update(step, sums);
  }
}

void take_in_parts(const Split& split, Trace& trace) {
  Gradients sums{{"v", Floats(kSize)}, {"w", Floats(kSize)}};
  for (Step& step : trace.steps) {
    step.records.clear();
    for (int part = 0; part < split.parts; ++part) {
      add_pass(step, part, 1);
      for (auto& [name, sum] : sums) {
        float factor = part == 0 ? 0 : 1;
        for (const Touch& touch : split.touches) {
          if (touch.name == name && touch.step == step.index && touch.part == part) {
            factor = touch.factor;
          }
        }
        const Floats added =
            scaled(share(name, step.index, part, split.seed), split.weights.at(part));
        sum = plus(split.aliased && part > 0 ? added : scaled(sum, factor), added);
        add_backward(step, name, added, sum);
      }
    }
    add_update(step, sums);
  }
}

Change whole_and(const Split& split, const Change& change = {}) {
  return [=](const RunPlan& plan, Trace& trace) {
    plan.role == Role::Reference ? take_whole(trace) : take_in_parts(split, trace);
    if (change) change(plan, trace);
  };
}

Change both(const Split& split) {
  return [=](const RunPlan&, Trace& trace) { take_in_parts(split, trace); };
}

Report against_whole(const Split& split, const Change& change = {}, const std::string& more = "") {
  return audit_of("check: accumulation, " + more, whole_and(split, change), kTwoLoops);
}

Report alone(const Split& split, const std::string& more = "") {
  return audit_of("check: accumulation, " + more, both(split));
}

// In hundredths.
std::vector<int> weights_of(const Report& report) {
  std::vector<int> weights;
  for (const Json& weight : report.findings.at(0).evidence.at("weights")) {
    weights.push_back(static_cast<int>(std::lround(100 * weight.get<double>())));
  }
  return weights;
}

TEST(Accumulation, ARightLoopPassesWithOrWithoutAReference) {
  EXPECT_EQ(gist(alone({})), "pass");
  EXPECT_EQ(gist(against_whole({})), "pass");
}

TEST(Accumulation, SaysThatOnlyAWholeBatchShowsTheWeights) {
  EXPECT_NE(to_text(alone({})).find("a missing division"), std::string::npos);
  EXPECT_EQ(to_text(against_whole({})).find("a missing division"), std::string::npos);
}

TEST(Accumulation, NeedsAStepWithTwoMicroBatches) {
  EXPECT_TRUE(is_inconclusive(alone({.parts = 1}), "two finite micro-batches"));
  EXPECT_EQ(gist(alone({.weights = {1, NAN, 1}})), "inconclusive");
}

TEST(Accumulation, NamesABrokenSumAndItsWeights) {
  struct Case {
    Split split;
    std::string finding;
    std::vector<int> weights;
  };
  const std::vector<Case> cases = {
      {{.touches = {{"w", 1, 0, 1}}}, "grad_not_zeroed in 1 at w", {100, 100, 100}},
      {{.touches = {{"w", 2, 1, 0}}}, "micro_batch_lost in 2 at w", {0, 100, 100}},
      {{.touches = {{"v", 3, 2, 0.5}}}, "grad_modified in 3 at v", {50, 50, 100}},
      {{.aliased = true}, "overwritten_buffer in 0 at v", {0, 0, 200}}};
  for (const Case& one : cases) {
    for (const Report& report : {alone(one.split), against_whole(one.split)}) {
      EXPECT_EQ(gist(report), one.finding + " (accumulated_grad)");
      EXPECT_EQ(weights_of(report), one.weights);
    }
  }
  const Json evidence = alone(cases[0].split).findings.at(0).evidence;
  EXPECT_NEAR(evidence.at("previous_weight").get<double>(), 1, 1e-3);
}

TEST(Accumulation, FitsWeightsAgainstTheWholeBatch) {
  const Report uneven = against_whole({.weights = {0.7F, 1.5F, 1}});
  EXPECT_EQ(gist(uneven), "micro_batch_weights in 0 at v (final_grad)");
  EXPECT_EQ(uneven.summary, "the micro-batches of step 0 do not add up");
  EXPECT_EQ(weights_of(uneven), (std::vector{70, 150, 100}));
  const Report even = against_whole({.weights = {3, 3, 3}});
  EXPECT_EQ(gist(even), "grad_scaled in 0 at v (final_grad)");
  EXPECT_EQ(weights_of(even), (std::vector{300, 300, 300}));
}

TEST(Accumulation, FitsWeightsEvenWhereTolerancesPass) {
  const Report report = against_whole({.weights = {1, 1.02F, 1}}, {}, "tolerance: {relative: 0.1}");
  EXPECT_EQ(weights_of(report), (std::vector{100, 102, 100}));
}

TEST(Accumulation, ScalingAfterTheLastMicroBatchIsNoFault) {
  const Change unscale = in_candidate([](Trace& trace) {
    for (Step& step : trace.steps) {
      for (Record& one : step.records) {
        if (one.values) scale(one, 0.25);
      }
    }
  });
  EXPECT_EQ(gist(against_whole({.weights = {4, 4, 4}}, unscale)), "pass");
}

TEST(Accumulation, TheWholeBatchVouchesForASumThatIsBrokenOnPurpose) {
  Split halving{.weights = {2, 1, 1}};
  for (int step = 0; step < 4; ++step) {
    for (const char* name : {"v", "w"}) halving.touches.push_back({name, step, 1, 0.5});
  }
  EXPECT_EQ(gist(against_whole(halving)), "pass");
  EXPECT_EQ(gist(alone(halving)), "grad_modified in 0 at v (accumulated_grad)");
}

TEST(Accumulation, CountsTheRowsOfAMicroBatchThatNeverRan) {
  const Report report = against_whole({.parts = 2});
  EXPECT_EQ(gist(report), "micro_batch_lost in 0 at v (final_grad)");
  EXPECT_TRUE(has(messages(report.findings), "32 rows to fc, and the whole batch 48"));
}

TEST(Accumulation, AnAllowedBreakHidesNoOtherParameters) {
  const std::string allow = "allow: {cause: micro_batch_lost, match: v}";
  const Touch allowed{"v", 0, 1, 0};
  EXPECT_EQ(gist(alone({.touches = {allowed}}, allow)), "pass");
  EXPECT_EQ(gist(against_whole({.touches = {allowed}}, {}, allow)), "pass");
  for (const int step : {0, 1, 3}) {
    for (const float factor : {0.0F, 0.5F}) {
      const Split split{.touches = {allowed, {"w", step, 2, factor}}};
      for (const Report& report : {alone(split, allow), against_whole(split, {}, allow)}) {
        EXPECT_EQ(gist(report), concat(factor == 0 ? "micro_batch_lost" : "grad_modified", " in ",
                                       step, " at w (accumulated_grad)"));
        EXPECT_EQ(gist(report.notes), "micro_batch_lost in 0 at v (accumulated_grad)");
      }
    }
  }
}

TEST(Accumulation, BlamesABatchNormOnlyIfItRanAndAGradientOrItsOwnStateDiffers) {
  const auto audited = [](const Split& split, const std::string& norm, const std::string& odd) {
    return gist(against_whole(split, [&](const RunPlan& plan, Trace& trace) {
      if (plan.note_layers) trace.facts.batch_norms = {norm};
      const float state = plan.role == Role::Reference ? 1 : 2;
      trace.steps[1].records.push_back(record<float>(odd, Kind::State, {state}));
    }));
  };
  EXPECT_EQ(audited({.seed = 5}, "fc", "ema"), "batch_statistics in 0 at fc (value)");
  EXPECT_EQ(audited({.seed = 5}, "idle", "ema"), "wrong_backward in 0 at v (final_grad)");
  EXPECT_EQ(audited({}, "fc", "ema"), "wrong_update in 1 at ema (state)");
  EXPECT_EQ(audited({}, "fc", "fc.running_mean"), "batch_statistics in 1 at fc (value)");
}

TEST(Accumulation, TellsALayerThatMixesSamplesFromOtherSamples) {
  const auto with_other = [](const Site& site) {
    return against_whole({.seed = 5}, [&site](const RunPlan& plan, Trace& trace) {
      if (plan.role == Role::Reference) return;
      at(trace, 0, site).fingerprint = value(normal(kRows, 9, 3)).fingerprint;
    });
  };
  EXPECT_EQ(gist(with_other(kValue)), "batch_statistics in 0 at fc (value)");
  EXPECT_TRUE(is_inconclusive(with_other(kInput), "the two runs were fed different data"));
}

TEST(Accumulation, DrawsInTheModelAreAnObstacleOnlyIfGradientsDiffer) {
  for (const Facts& facts : {Facts{.dropouts = {0.1}}, Facts{.draws = true}}) {
    const Change draws = [&facts](const RunPlan& plan, Trace& trace) {
      if (!plan.note_layers) return;
      trace.facts.dropouts = facts.dropouts;
      trace.facts.draws = facts.draws;
    };
    EXPECT_TRUE(is_inconclusive(against_whole({.seed = 5}, draws), "other random numbers"));
    EXPECT_EQ(gist(against_whole({}, draws)), "pass");
    EXPECT_EQ(gist(against_whole({.parts = 2}, draws)), "micro_batch_lost in 0 at v (final_grad)");
  }
}

TEST(Accumulation, DrawsOnTapesAreAnObstacleOnlyIfTheRunsDrawOtherwise) {
  const auto audited = [](int calls, const std::string& rate) {
    return against_whole({.seed = 5}, [&](const RunPlan& plan, Trace& trace) {
      if (!plan.tape_from) return;
      const int count = plan.role == Role::Reference ? 1 : calls;
      const Op draw = op("dropout", 5, {}, {tensor(1, 1, 48 / count)}, {{"p", rate}});
      trace.tape = Taping().step(0).run(std::vector(count, with(&Op::is_random, draw))).tape;
    });
  };
  EXPECT_TRUE(is_inconclusive(audited(3, "0.1"), "other random numbers"));
  EXPECT_EQ(gist(audited(1, "0.1")), "wrong_backward in 0 at v (final_grad)");
  EXPECT_EQ(gist(audited(3, "0.0")), "wrong_backward in 0 at v (final_grad)");
}

TEST(Accumulation, FindsTheLineThatTouchedGrad) {
  const Site sum{"w", Kind::AccumulatedGrad};
  const Tape tape = Taping()
                        .run({probe(sum, tensor(1, 1)), op("neg", 6, {}, {tensor(2, 2)}),
                              op("zero_", 7, {}, {into(tensor(1, 0))}), probe(sum, tensor(1, 3))})
                        .tape;
  const Report report =
      against_whole({.touches = {{"w", 1, 1, 0}}}, [&tape](const RunPlan& plan, Trace& trace) {
        if (plan.tape_from) trace.tape = tape;
      });
  EXPECT_EQ(report.findings.at(0).source.value_or(Source{}).line, 7);
}

TEST(Checks, ParityAloneSeesABrokenSumOnlyWhereEagerLacksIt) {
  const Split lossy{.touches = {{"w", 2, 1, 0}}};
  const std::string lost = "micro_batch_lost in 2 at w (accumulated_grad)";
  EXPECT_EQ(gist(audit_of("", both(lossy))), "pass");
  EXPECT_EQ(gist(audit_of("check: [parity, accumulation]", both(lossy))), lost);
  const Report report = audit_of("", [&lossy](const RunPlan& plan, Trace& trace) {
    take_in_parts(plan.role == Role::Reference ? Split{} : lossy, trace);
  });
  EXPECT_EQ(gist(report), lost);
  EXPECT_EQ(weights_of(report), (std::vector{0, 100, 100}));
}

TEST(Checks, BothTakeAReferenceThatSplitsItsBatchOrOneThatDoesNot) {
  const std::string checks = "check: [accumulation, parity]";
  const Report twin = audit_of(checks, both({}), kTwoLoops);
  EXPECT_EQ(twin.title, "eager vs replay, accumulation");
  EXPECT_EQ(twin.check, "parity, accumulation");
  EXPECT_EQ(twin.coverage.sites, 3 + 2 * 4);
  const Report whole = audit_of(checks, whole_and({}), kTwoLoops);
  EXPECT_EQ(gist(whole), "pass");
  EXPECT_EQ(whole.coverage.sites, 2 * 2);
  EXPECT_TRUE(has(gaps(whole), "the reference takes each batch whole"));
}

TEST(Checks, OnlyParityNeedsACapture) {
  const Change eager = [](const RunPlan&, Trace& trace) {
    take_in_parts({}, trace);
    trace.facts.captures = false;
    trace.facts.replays.clear();
  };
  EXPECT_EQ(gist(audit_of("check: accumulation", eager)), "pass");
  EXPECT_TRUE(is_inconclusive(audit_of("check: [parity, accumulation]", eager), "was captured"));
}

}  // namespace
}  // namespace gradaudit::testing
