#include "checks/diff.h"

#include <unistd.h>

#include "tests/traces.h"

namespace gradaudit::testing {
namespace {

Trace script(std::size_t steps = 4) {
  Trace trace = training();
  trace.facts.is_script = true;
  trace.steps.resize(steps);
  return trace;
}

Trace off(int step, float factor, Trace trace = script()) {
  scale(at(trace, step, kState), factor);
  return trace;
}

Trace cut_off(std::size_t steps) {
  Trace trace = script(steps);
  trace.is_cut_off = true;
  return trace;
}

void write(const std::filesystem::path& folder, const Trace& trace) {
  Trace run = as_planned({}, trace);
  RunWriter writer(folder);
  trace.is_cut_off ? writer.flush(run) : writer.finish(run);
}

class Diff : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  Recording stored(std::vector<Trace> ranks, const std::string& settings = "",
                   const std::string& provenance = "{}") {
    const int count = static_cast<int>(ranks.size());
    Recording made =
        Recording::create(folder_ / concat(count_++), config_of(settings), provenance, count);
    for (int rank = 0; rank < count; ++rank) {
      ranks[rank].facts.rank = rank;
      write(made.folder(rank, 0), ranks[rank]);
    }
    return made;
  }

  Report diff_of(const Trace& reference, const Trace& candidate, const std::string& settings = "") {
    return diff(config_of(settings), stored({reference}), stored({candidate}));
  }

 private:
  std::filesystem::path folder_ = concat(::testing::TempDir(), getpid(), "-recordings");
  int count_ = 0;
};

TEST_F(Diff, EqualRecordingsPassWithoutAnyCapture) {
  const Recording one = stored({script()}, "seed: 1", R"({"torch": "2.11", "device": "cpu"})");
  const Recording other = stored({script()}, "seed: 2", R"({"torch": "2.12", "device": "cpu"})");
  const Report report = diff({}, one, other);
  EXPECT_EQ(report.summary, "equal bit for bit in 4 steps");
  EXPECT_EQ(report.title, one.path.string() + " vs " + other.path.string());
  EXPECT_EQ(report.backend, "diff");
  EXPECT_EQ(messages(report.notes), "the recordings differ in seed (1, 2), torch (2.11, 2.12)\n");
}

TEST_F(Diff, RoundingIsExcusedOnlyByTheReferencesNoiseRuns) {
  const Recording reference = stored({script()});
  const Recording near = stored({off(2, 1.002F)});
  EXPECT_EQ(gist(diff({}, reference, near)), "wrong_update in 2 at w (state)");
  const Recording nearer = stored({off(2, 1.0001F)});
  EXPECT_TRUE(is_inconclusive(diff({}, reference, nearer), "the reference has no noise runs"));
  EXPECT_EQ(gist(diff(config_of("tolerance: exact"), reference, nearer)),
            "wrong_update in 2 at w (state)");

  Trace jittered = script();
  scale_steps(jittered, 1.001F);
  write(reference.folder(0, 1), jittered);
  EXPECT_EQ(diff({}, reference, near).summary,
            "within tolerance in 4 steps; an error of 0.41% would have shown");
  const Report far = diff({}, reference, stored({off(2, 1.01F)}));
  EXPECT_EQ(gist(far), "wrong_update in 2 at w (state)");
  EXPECT_EQ(messages(far.notes), "");
}

TEST_F(Diff, SaysThatItCannotJudgeSingleElements) {
  const Report report = diff_of(script(), off(2, 1.001F), "tolerance: {rtol: 0.01}");
  EXPECT_TRUE(is_inconclusive(report, "no elements"));
  EXPECT_EQ(gist(diff_of(script(), off(2, 1.001F), "tolerance: {atol: 0.1}")), "pass");
}

TEST_F(Diff, ComparesACutOffRecordingAsFarAsItGot) {
  for (const Report& report : {diff_of(off(2, 2), cut_off(2)), diff_of(cut_off(2), off(2, 2))}) {
    EXPECT_TRUE(is_inconclusive(report, "was cut off after step 1"));
  }
  EXPECT_EQ(gist(diff_of(off(2, 2), cut_off(2), "steps: {to: 2}")), "pass");
  EXPECT_EQ(gist(diff_of(script(), off(1, 2, cut_off(2)))), "wrong_update in 1 at w (state)");
  const Report empty = diff_of(script(), cut_off(0));
  EXPECT_EQ(empty.summary, "a recording ended early");
  EXPECT_TRUE(is_inconclusive(empty, "was cut off before a step ended"));
}

TEST_F(Diff, AShorterScriptPassesOnlyIfItWasStopped) {
  Trace shorter = script(2);
  EXPECT_TRUE(is_inconclusive(diff_of(script(), shorter), "the runs finished different steps"));
  shorter.facts.stopped = true;
  EXPECT_EQ(diff_of(script(), shorter).summary, "equal bit for bit in 2 steps");
}

TEST_F(Diff, BlamesAFailureOnTheCaptureOnlyInACandidateThatHasOne) {
  Trace failed = script(2);
  failed.facts.failure = {.step = 2, .message = "it raised"};
  EXPECT_TRUE(is_inconclusive(diff_of(script(), failed), "it raised"));
  failed.facts.replays = {1};
  EXPECT_EQ(gist(diff_of(script(), failed)), "not_capturable in 2");
  EXPECT_TRUE(is_inconclusive(diff_of(failed, script()), "it raised"));
}

TEST_F(Diff, ComparesOnlyTheConfigsStepsAndTheSitesThatBothProbed) {
  Trace candidate = off(0, 2, off(3, 2));
  scale(candidate.start[0], 2);
  EXPECT_EQ(diff_of(script(), candidate, "steps: {from: 1, to: 3}").summary,
            "equal bit for bit in 2 steps");
  const Recording without_w = stored({script()}, "probes: {match: w, skip: true}");
  EXPECT_EQ(gist(diff({}, without_w, stored({candidate}))), "pass");
}

TEST_F(Diff, ChecksNoSumsOfASkippedParameter) {
  Trace broken = script();
  scale(at(broken, 1, {"w", Kind::AccumulatedGrad}), 3);
  EXPECT_EQ(diff_of(broken, broken, "check: accumulation").verdict, Verdict::Fail);
  const std::string skipping = "check: accumulation, probes: {match: w, skip: true}";
  EXPECT_EQ(gist(diff_of(broken, broken, skipping).findings), "");
}

TEST_F(Diff, TheRankThatWentWrongFirstSpeaksForAll) {
  const Recording reference = stored({script(), script(), script()});
  const Report report = diff({}, reference, stored({off(3, 2), script(), off(1, 2)}));
  EXPECT_EQ(gist(report), "wrong_update in 1 at w (state)");
  EXPECT_EQ(report.findings.at(0).rank, 2);
  EXPECT_EQ(report.coverage.ranks, 3);
}

TEST_F(Diff, ReplicasAreHeldAgainstOneProcess) {
  const Recording one = stored({script()});
  Trace other = script();
  scale(at(other, 0, {"fc", Kind::Value}), 2);
  EXPECT_EQ(diff({}, one, stored({script(), other})).verdict, Verdict::Pass);
  EXPECT_EQ(diff({}, one, stored({script(), script()})).summary, "two ranks do the same work");
  EXPECT_EQ(gist(diff({}, one, stored({script(), off(2, 2)}))), "ranks_disagree in 2 at w (state)");
}

TEST_F(Diff, HoldsReplicasAgainstEachOther) {
  Trace replica = script();
  replica.facts.replicas = {{"w", 0}};
  const Recording split = stored({replica, off(2, 2, replica)});
  EXPECT_EQ(gist(diff({}, split, split)), "ranks_disagree in 2 at w (state)");
}

}  // namespace
}  // namespace gradaudit::testing
