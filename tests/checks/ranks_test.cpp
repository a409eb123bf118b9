#include "checks/runs/lockstep.h"
#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

using RankChange = std::function<void(int rank, const RunPlan&, Trace&)>;

// The report of rank 0 of three, which all replicate "w" and "v" unless `change` says otherwise.
Report audit_ranks(const std::string& settings, const RankChange& change) {
  const Config config = config_of(settings);
  return audit(config, [&](const RunPlan& plan) {
    std::vector<Trace> ranks;
    for (int rank = 0; rank < 3; ++rank) {
      Trace trace = training(plan.role);
      trace.facts.rank = rank;
      trace.facts.replicas = {{"w", 0}, {"v", 0}};
      change(rank, plan, trace);
      ranks.push_back(as_planned(plan, std::move(trace)));
    }
    Trace own = ranks[0];
    for (const Trace& rank : ranks) own.ranks.push_back(digest(config, rank));
    return own;
  });
}

TEST(Ranks, NamesTheOddRankEvenIfItsReferenceIsWrongToo) {
  for (const int odd : {0, 2}) {
    const Report report = audit_ranks("", [odd](int rank, const RunPlan&, Trace& trace) {
      if (rank == odd) scale(at(trace, 1, kFinalGrad), 1.000001F);
    });
    EXPECT_EQ(gist(report), "ranks_disagree in 1 at w (final_grad)");
    EXPECT_EQ(report.summary, "the ranks disagree in step 1");
    EXPECT_EQ(report.findings.at(0).rank, odd);
    EXPECT_EQ(report.findings.at(0).evidence.at("ranks").dump(),
              odd == 0 ? "[[1,2],[0]]" : "[[0,1],[2]]");
  }
}

TEST(Ranks, AccountsForAStartOrAFinalGradientThatDiffersFromEager) {
  const auto on_rank_0 = [](const Change& change) {
    return gist(audit_ranks("", [&change](int rank, const RunPlan& plan, Trace& trace) {
      if (rank == 0) change(plan, trace);
    }));
  };
  EXPECT_EQ(on_rank_0(in_candidate([](Trace& trace) { scale(trace.start[0], 2); })),
            "ranks_disagree in 0 at w (state)");
  EXPECT_EQ(on_rank_0(in_candidate([](Trace& trace) { scale(at(trace, 1, kFinalGrad), 2); })),
            "ranks_disagree in 1 at w (final_grad)");
  EXPECT_EQ(on_rank_0(in_candidate([](Trace& trace) { scale(at(trace, 1, kState), 2); })),
            "wrong_update in 1 at w (state)");
}

TEST(Ranks, HoldsOnlyReplicasOfOneCopyAgainstEachOther) {
  for (const int leader : {0, 2}) {
    const Report report = audit_ranks("", [leader](int rank, const RunPlan&, Trace& trace) {
      if (rank != 2) return;
      trace.facts.replicas["w"] = leader;
      scale(at(trace, 1, kState), 2);
    });
    EXPECT_EQ(gist(report), leader == 0 ? "ranks_disagree in 1 at w (state)" : "pass");
  }
}

TEST(Ranks, WithoutReplicasTheReferenceShowsWhichGradientsAreReduced) {
  for (const bool is_reduced : {true, false}) {
    const Report report = audit_ranks("", [=](int rank, const RunPlan& plan, Trace& trace) {
      trace.facts.replicas.clear();
      if (is_reduced && plan.role == Role::Reference) return;
      if (rank == 1) scale(at(trace, 2, kFinalGrad), 2);
    });
    EXPECT_EQ(gist(report), is_reduced ? "ranks_disagree in 2 at w (final_grad)" : "pass");
  }
}

TEST(Ranks, GoesOnAfterAnAllowedFinding) {
  for (const int step : {0, 3}) {
    const RankChange drift = [step](int rank, const RunPlan&, Trace& trace) {
      if (rank != 1) return;
      for (int each = 0; each < 4; ++each) scale(at(trace, each, kState), 2);
      scale(at(trace, step, {"v", Kind::State}), 2);
    };
    const Report report = audit_ranks("allow: {cause: ranks_disagree, match: w}", drift);
    EXPECT_EQ(gist(report), concat("ranks_disagree in ", step, " at v (state)"));
    EXPECT_EQ(gist(report.notes), "ranks_disagree in 0 at w (state)");
    EXPECT_EQ(gist(audit_ranks("allow: {cause: ranks_disagree}", drift)), "pass");
  }
}

TEST(Ranks, NeedNoContrastWithTheReference) {
  const Report report =
      audit_ranks("", [](int, const RunPlan&, Trace& trace) { trace.facts.backend = "eager"; });
  EXPECT_EQ(gist(report), "pass");
  EXPECT_TRUE(has(gaps(report), "all but the ranks' agreement"));
}

}  // namespace
}  // namespace gradaudit::testing
