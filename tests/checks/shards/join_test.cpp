#include "checks/shards/join.h"

#include <gtest/gtest.h>

#include "checks/shards/share.h"
#include "src/cpu/placed.h"
#include "src/store/step_file.h"
#include "tests/records.h"

namespace gradaudit::testing {
namespace {

constexpr std::int64_t kSize = 1001;

Floats whole() {
  return normal(kSize, 1);
}

// A rank that has `values`, which start there.
Trace rank_with(const Floats& values, std::int64_t start, int term = 0, int terms = 1) {
  Record placed = record("w", Kind::FinalGrad, values);
  const Record plain = placed;
  const Placement placement{{kSize}, {{{start, std::ssize(values)}}}, term, terms};
  const Shape strides{1};
  placed.fingerprint =
      cpu::fingerprint({values.data(), placed.dtype, placed.shape, strides}, placement);
  placed.placement = std::make_shared<Placement>(placement);
  return {.steps = {{0, {plain, placed}}}};
}

Trace part(std::int64_t start, std::int64_t end, float factor = 1) {
  const Floats values = scaled(whole(), factor);
  return share_of(rank_with({values.begin() + start, values.begin() + end}, start));
}

Trace reference() {
  return join_ranks({part(0, kSize)});
}

const Fingerprint& only(const Trace& joined) {
  return joined.steps.at(0).records.at(0).fingerprint;
}

TEST(Join, ShardsAndTheirCopiesGiveTheWholeTensor) {
  const Trace joined = join_ranks({part(0, 333), part(333, 333), part(333, kSize), part(0, 333)});
  EXPECT_EQ(only(joined).hash, only(reference()).hash);
  EXPECT_LT(distance(fingerprint(whole()), only(joined)).relative(), 1e-12);
  EXPECT_NEAR(only(joined).norm, fingerprint(whole()).norm, 1e-9);
}

TEST(Join, AMissingShardIsNoTensor) {
  const Trace joined = join_ranks({part(0, 333), part(0, 333)});
  EXPECT_TRUE(joined.steps.at(0).records.empty());
  EXPECT_EQ(joined.unreadable.at({"w", Kind::FinalGrad}), kUnplaced);
}

TEST(Join, TheCopyThatIsFurthestOffCounts) {
  const Trace one = reference();
  const Trace joined = join_ranks({part(0, kSize), part(0, kSize, 2), part(0, kSize, 1.5)}, &one);
  EXPECT_NEAR(only(joined).norm / only(one).norm, 2, 1e-6);
}

TEST(Join, TheTermsOfAPartialTensorAddUpWithTheirNorm) {
  const Trace one = reference();
  const Trace joined = join_ranks({share_of(rank_with(scaled(whole(), 3), 0, 0, 2)),
                                   share_of(rank_with(scaled(whole(), -2), 0, 1, 2))},
                                  &one);
  EXPECT_LT(distance(only(one), only(joined)).relative(), 1e-6);
  EXPECT_NEAR(only(joined).norm / only(one).norm, 1, 1e-6);
}

TEST(Join, APlacementIsStored) {
  const Trace rank = rank_with(normal(7, 2), 40, 1, 2);
  Trace run;
  const Step step = store::decode_step(store::encode_step(rank.steps[0], rank), run);
  ASSERT_EQ(step.records.size(), 2);
  EXPECT_EQ(step.records[0].placement, nullptr);
  EXPECT_EQ(*step.records[1].placement, *rank.steps[0].records[1].placement);
  EXPECT_EQ(step.records[1].fingerprint.hash, rank.steps[0].records[1].fingerprint.hash);
}

}  // namespace
}  // namespace gradaudit::testing
