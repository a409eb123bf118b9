#include "checks/compare/tolerance.h"

#include <gtest/gtest.h>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

using Mode = Tolerance::Mode;

constexpr Tolerance kExact{.mode = Mode::Exact};
constexpr Tolerance kOnePercent{.mode = Mode::Relative, .relative = 1e-2};

TEST(Tolerance, ExactSeesAnUlpThatTheSketchMayNot) {
  Floats values = normal(100'000, 0);
  const Record reference = value(values);
  EXPECT_TRUE(judge(reference, value(values), kExact).bitwise);
  values[77] = std::nextafter(values[77], 9.0F);
  EXPECT_EQ(judge(reference, value(values), kExact).mismatch, Mismatch::Values);
}

TEST(Tolerance, RelativeNeedsValuesOnlyNearItsLimit) {
  const Floats values = normal(10'000, 1, 1e-5F);
  const auto judged = [&](float factor, bool keep) {
    return judge(value(values, keep), value(scaled(values, factor), keep), kOnePercent);
  };
  EXPECT_EQ(judged(1.001F, false).mismatch, Mismatch::None);
  EXPECT_EQ(judged(2, false).mismatch, Mismatch::Values);
  EXPECT_FALSE(judged(1.001F, false).needs_values || judged(2, false).needs_values);
  EXPECT_TRUE(judged(1.0101F, false).needs_values);
  EXPECT_EQ(judged(1.0101F, true).mismatch, Mismatch::Values);
  EXPECT_EQ(judged(1.0099F, true).mismatch, Mismatch::None);
}

TEST(Tolerance, NoRelativeLimitExcusesADepartureFromZero) {
  EXPECT_EQ(judge(value<float>({0}), value<float>({1e-20F}), kOnePercent).mismatch,
            Mismatch::Values);
}

TEST(Tolerance, ElementwiseHoldsEachElementToItsOwnSize) {
  const Tolerance tolerance{.mode = Mode::Elementwise, .rtol = 0.01, .atol = 0.125};
  const Record reference = value<float>({1000, 0, INFINITY}, true);
  const auto mismatch = [&](const Floats& values) {
    return judge(reference, value(values, true), tolerance).mismatch;
  };
  EXPECT_EQ(mismatch({1010, 0.125F, INFINITY}), Mismatch::None);
  EXPECT_EQ(mismatch({1000, 0.126F, INFINITY}), Mismatch::Values);
  EXPECT_EQ(mismatch({1000, 0, -INFINITY}), Mismatch::Nonfinite);
  EXPECT_TRUE(judge(reference, value<float>({1001, 0, INFINITY}), tolerance).needs_values);
}

TEST(Tolerance, ShapesAndTypesMustMatch) {
  EXPECT_EQ(judge(value<float>({1}), value<float>({1, 0}), kOnePercent).mismatch, Mismatch::Shape);
  EXPECT_EQ(judge(value<float>({1}), value<double>({1}), kOnePercent).mismatch, Mismatch::DType);
}

}  // namespace
}  // namespace gradaudit::testing
