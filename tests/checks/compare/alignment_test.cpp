#include "checks/compare/alignment.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

using Records = std::vector<Record>;

Record one(const char* name, float number) {
  return record<float>(name, Kind::Value, {number});
}

std::vector<std::pair<int, int>> indices(const Records& reference, const Records& candidate) {
  const auto index = [](const Record* record, const Records& all) {
    return record == nullptr ? -1 : static_cast<int>(record - all.data());
  };
  std::vector<std::pair<int, int>> found;
  for (const Pair& pair : align(reference, candidate).pairs) {
    found.emplace_back(index(pair.reference, reference), index(pair.candidate, candidate));
  }
  return found;
}

using Expected = std::vector<std::pair<int, int>>;

TEST(Alignment, PairsEqualCountsInOrderEvenIfSwapped) {
  EXPECT_EQ(indices({one("a", 1), one("a", 2)}, {one("a", 2), one("a", 1)}),
            (Expected{{0, 0}, {1, 1}}));
}

TEST(Alignment, FollowsTheReferenceAndPlacesStrangersAfterTheirNeighbour) {
  EXPECT_EQ(
      indices({one("a", 1), one("b", 2), one("c", 3)}, {one("b", 2), one("a", 1), one("new", 4)}),
      (Expected{{0, 1}, {-1, 2}, {1, 0}, {2, -1}}));
}

TEST(Alignment, PassesOverRepeats) {
  const Records once{one("a", 1), one("a", 2)};
  const Records twice{one("a", 1), one("a", 1), one("a", 2.001F), one("a", 2.001F)};
  EXPECT_EQ(indices(once, twice), (Expected{{0, 0}, {1, 2}}));
  EXPECT_EQ(indices(twice, once), (Expected{{0, 0}, {2, 1}}));
  EXPECT_EQ(align(once, twice).surplus.size(), 2);
}

// Calls of one module, each with its own values.
Records calls(int count, float factor = 1) {
  Records made;
  made.reserve(count);
  for (int call = 0; call < count; ++call)
    made.push_back(record("cell", Kind::Value, scaled(normal(32, call + 1), factor)));
  return made;
}

TEST(Alignment, FindsThousandsOfCallsAmongOthersAndTheirRecomputes) {
  const Records reference = calls(2000);
  const Records rounded = calls(2000, 1.002F);
  Records candidate = calls(300, -1);
  candidate.insert(candidate.end(), rounded.begin(), rounded.end());
  candidate.insert(candidate.end(), rounded.rbegin(), rounded.rend());
  candidate[1300] = one("cell", 7);
  Expected expected;
  for (int call = 0; call < 2000; ++call) expected.emplace_back(call, 300 + call);
  EXPECT_EQ(indices(reference, candidate), expected);
}

TEST(Alignment, PairsThousandsOfCallsInAnyOrder) {
  const Records reference = calls(2000);
  Records candidate = calls(2000, 1.002F);
  std::ranges::reverse(candidate);
  candidate[500] = one("cell", 7);
  for (const Pair& pair : align(reference, candidate, true).pairs)
    ASSERT_EQ(pair.reference - reference.data(), 1999 - (pair.candidate - candidate.data()));
}

}  // namespace
}  // namespace gradaudit::testing
