#include "src/fingerprint.h"

#include <gtest/gtest.h>

#include <limits>
#include <set>
#include <thread>

#include "tests/records.h"

namespace gradaudit::testing {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(Hash, TellsApartWhatSumsAndXorsCannot) {
  const std::vector<Floats> tensors = {{1, 2, 3, 4},   {-1, -2, -3, -4}, {2, 1, 3, 4},
                                       {-1, -2, 3, 4}, {5, 5, 5, 5},     {0, 0, 0, 0}};
  std::set<std::uint64_t> hashes;
  std::set<std::uint64_t> wide_hashes;
  for (const Floats& tensor : tensors) {
    hashes.insert(fingerprint(tensor).hash);
    wide_hashes.insert(fingerprint(std::vector<double>(tensor.begin(), tensor.end())).hash);
  }
  EXPECT_EQ(hashes.size(), tensors.size());
  EXPECT_EQ(wide_hashes.size(), tensors.size());
}

TEST(Hash, SeesEachBitOfEachElement) {
  const Floats values = normal(300, 0);
  std::set<std::uint64_t> hashes{fingerprint(values).hash};
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const int bit : {0, 11, 22, 23, 31}) {
      Floats changed = values;
      changed[i] = bits_as<float>(bits_as<std::uint32_t>(values[i]) ^ (1U << bit));
      EXPECT_TRUE(hashes.insert(fingerprint(changed).hash).second);
    }
  }
}

TEST(Hash, TakesBothZerosAndAllNansAlike) {
  EXPECT_EQ(fingerprint<float>({0.0F, kNan}).hash,
            fingerprint<float>({-0.0F, bits_as<float>(0xFFC01234U)}).hash);
  EXPECT_NE(fingerprint<float>({kInf}).hash, fingerprint<float>({-kInf}).hash);
}

TEST(Norm, NeitherOverflowsNorVanishes) {
  for (const double size : {1e-300, 1e-40, 1e30, 1e300}) {
    EXPECT_NEAR(fingerprint<double>({3 * size, 4 * size}).norm / size, 5, 1e-12);
  }
  for (const float size : {1e-30F, 1e30F}) {
    EXPECT_NEAR(fingerprint<float>({3 * size, -4 * size}).norm / size, 5, 1e-6);
  }
}

TEST(Sketch, EstimatesDenseErrors) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Floats reference = normal(5000 + 997 * seed, seed);
    const Distance gap = distance(fingerprint(reference), fingerprint(scaled(reference, 1.01F)));
    EXPECT_NEAR(gap.relative() / 0.01, 1, 0.17);
  }
}

TEST(Sketch, EstimatesAnErrorInOneColumnOrAConstantOne) {
  for (const std::size_t width : {1, 255, 256, 768, 4096}) {
    const Floats reference(width * 400);
    Floats candidate = reference;
    for (std::size_t i = width / 2; i < candidate.size(); i += width) candidate[i] = 1;
    EXPECT_NEAR(distance(fingerprint(reference), fingerprint(candidate)).error / 20, 1, 0.25);
  }
}

TEST(Sketch, SeesFloat64ErrorsThatFloatsWouldHide) {
  const Distance gap = distance(fingerprint<double>({1, 2}), fingerprint<double>({1, 2 + 1e-13}));
  EXPECT_NEAR(gap.error, 1e-13, 1e-15);
}

TEST(Sketch, IsNotDrownedByMasks) {
  for (const float mask : {-1e9F, std::numeric_limits<float>::lowest(), -kInf}) {
    const Distance gap =
        distance(fingerprint<float>({3, mask, 4}), fingerprint<float>({3, mask, 5}));
    EXPECT_DOUBLE_EQ(gap.relative(), 0.2);
  }
}

TEST(Sketch, CountsLargeValuesThatDiffer) {
  // One on each side of the limit for masks.
  const Distance gap =
      distance(fingerprint<float>({-0x1p29F}), fingerprint<float>({-0x1.fffffep28F}));
  EXPECT_NEAR(gap.relative(), 0x1p-24, 1e-12);
}

TEST(Threads, GiveTheSameHashAndSums) {
  const Floats values = normal(200'001, 1);
  const Shape shape{std::ssize(values)};
  const Shape strides{1};
  const Fingerprint split = cpu::fingerprint({values.data(), DType::Float32, shape, strides},
                                             [](std::int64_t count, const cpu::Work& work) {
                                               const std::jthread other(work, 0, count / 2);
                                               work(count / 2, count);
                                             });
  const Fingerprint whole = fingerprint(values);
  EXPECT_EQ(split.hash, whole.hash);
  EXPECT_NEAR(split.norm, whole.norm, 1e-9);
  for (int i = 0; i < kBuckets; ++i) EXPECT_NEAR((*split.sketch)[i], (*whole.sketch)[i], 1e-9);
}

// Stored traces hold fingerprints and no values, so other arithmetic could never be migrated.
TEST(Fingerprint, StaysAsTraceFormat1HasIt) {
  Floats values(100'003);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(i * i % 2001) - 1000;
  values[7] = -0.0F;
  values[70'000] = -1e9F;
  values[90'000] = NAN;
  const Fingerprint got = fingerprint(values);
  EXPECT_EQ(got.hash, 0x3534A14EC8E21988U);
  EXPECT_EQ(got.nonfinite_hash, 0x2C414013C7C4130DU);
  EXPECT_EQ(got.mask_hash, 0xF8F883631E73352AU);
  const Sketch& sketch = *got.sketch;
  EXPECT_EQ((std::array{sketch[0], sketch[100], sketch[255]}),
            (std::array<double, 3>{3170, 1025, 2230}));
}

}  // namespace
}  // namespace gradaudit::testing
