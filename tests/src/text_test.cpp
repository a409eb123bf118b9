#include "src/text.h"

#include <gtest/gtest.h>

#include <cmath>

namespace gradaudit::testing {
namespace {

TEST(Text, ADecimalReadsAsTheUserWroteIt) {
  EXPECT_EQ(decimal(0.1 * 0.1), "0.01");
  EXPECT_EQ(decimal(2), "2.0");
  EXPECT_EQ(decimal(-0.0), "-0.0");
  EXPECT_EQ(decimal(1e-8), "1e-08");
  EXPECT_EQ(decimal(1.00000000000001), "1.00000000000001");
  EXPECT_EQ(decimal(-HUGE_VAL), "-inf");
  EXPECT_EQ(decimal(-std::nan("")), "nan");
}

}  // namespace
}  // namespace gradaudit::testing
