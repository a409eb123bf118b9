#include "checks/compare/error_map.h"

#include <gtest/gtest.h>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

ErrorMap map_of(const Floats& reference, const Floats& candidate, const Shape& shape) {
  Record expected = value(reference, true);
  Record got = value(candidate, true);
  expected.shape = got.shape = shape;
  return map_errors(expected, got);
}

TEST(ErrorMap, FindsOneWrongColumn) {
  const Floats reference(600);
  Floats candidate = reference;
  candidate[130] = 3;
  candidate[530] = -4;
  const ErrorMap map = map_of(reference, candidate, {3, 200});
  EXPECT_EQ(map.elements, 600);
  EXPECT_EQ(map.differing, 2);
  EXPECT_EQ(map.worst.at(0).index, (Shape{2, 130}));
  EXPECT_EQ(map.worst.at(0).candidate, -4);
  EXPECT_EQ(map.axes.at(0).error, (std::vector<double>{3, 0, 4}));
  const AxisError& columns = map.axes.at(1);
  EXPECT_EQ(columns.affected, 1);
  EXPECT_EQ(columns.first, 130);
  EXPECT_DOUBLE_EQ(columns.error.at(130 / columns.bin), 5);
}

TEST(ErrorMap, PutsNansFirstAndIgnoresThoseOfBothRuns) {
  const ErrorMap map = map_of({NAN, 1, 2}, {NAN, 100, NAN}, {3});
  EXPECT_EQ(map.differing, 2);
  EXPECT_EQ(map.worst.at(0).index, Shape{2});
  EXPECT_EQ(map.axes.at(0).affected, 2);
}

TEST(ErrorMap, TakesAScalar) {
  const ErrorMap map = map_of({1}, {2}, {});
  EXPECT_EQ(map.differing, 1);
  EXPECT_TRUE(map.axes.empty());
}

}  // namespace
}  // namespace gradaudit::testing
