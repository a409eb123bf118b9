// How a noise run moves each number of a result, shared by the CPU and CUDA kernels.
// docs/tolerances.md gives the rules.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "src/portable.h"
#include "src/sums.h"

namespace gradaudit {

// What reading an op's tensors has shown. It points into memory on their device.
struct Surveys {
  float* has_fraction = nullptr;  // Not 0 if any input holds a number that is not whole.
  float* of_inputs = nullptr;     // The largest magnitude of each,
  int inputs = 0;
  float* of_result = nullptr;  // and that of the result. Only float16 needs these.
};

struct Shake {
  double size = 0;  // The largest relative change. Its negative mirrors the pattern.
  std::uint64_t seed = 0;
  double mask_limit = -INFINITY;  // Numbers at or under it stay.
  bool is_half = false;
  Surveys surveys;  // Empty where `size` is that of a wide type.
};

// `Value` is float, or double for a tensor of doubles.
template <typename Value>
class Shaker {
 public:
  // The surveys must be complete.
  GRADAUDIT_SHARED explicit Shaker(const Shake& shake)
      : size_(static_cast<Value>(shake.size)),
        mask_limit_(static_cast<Value>(shake.mask_limit)),
        bound_(static_cast<Value>(bound_of_counts(shake))),
        least_reach_(shake.is_half ? kSmallestNormalHalf : 0),
        most_(shake.is_half ? kLargestHalf : INFINITY),
        seed_(mix64(shake.seed)) {}

  // `index` is the number's place in logical order.
  GRADAUDIT_SHARED Value operator()(Value value, std::uint64_t index) const {
    if (!(value > mask_limit_ && value < INFINITY)) return value;
    const auto draw = static_cast<std::int32_t>(mix64(seed_ + index) >> 32U);
    const Value magnitude = std::fabs(value);
    // Below its normal range, a type's spacing no longer shrinks with the value.
    const Value reach = magnitude < least_reach_ ? least_reach_ : magnitude;
    const Value moved = value + static_cast<Value>(draw) * 0x1p-31F * size_ * reach;
    return magnitude <= bound_ ? within(moved, std::floor(value), std::ceil(value))
                               : within(moved, -most_, most_);
  }

 private:
  static constexpr float kSmallestNormalHalf = 0x1p-14F;
  static constexpr float kLargestHalf = 65504;

  GRADAUDIT_SHARED static Value within(Value value, Value least, Value most) {
    if (value < least) return least;
    return value > most ? most : value;
  }

  // Among values that are all below float16's normal range, a zero has most likely underflowed. If
  // all are zero, the product of the op's inputs tells how large they could have been.
  GRADAUDIT_SHARED static bool has_underflowed(const Surveys& surveys) {
    float largest = *surveys.of_result;
    if (largest == 0) {
      largest = 1;
      for (int i = 0; i < surveys.inputs; ++i) largest *= surveys.of_inputs[i];
    }
    return largest > 0 && largest < kSmallestNormalHalf;
  }

  // Up to which magnitude whole numbers stay, and no value crosses one, so that masks, counts and
  // probabilities remain what they are. In a narrow type, large values are whole by rounding alone:
  // there, a count is known by its whole inputs.
  GRADAUDIT_SHARED static double bound_of_counts(const Shake& shake) {
    const double size = std::fabs(shake.size);
    if (shake.surveys.has_fraction == nullptr) return 1 / (16 * size);
    if (shake.is_half && has_underflowed(shake.surveys)) return -1;
    return *shake.surveys.has_fraction != 0 ? 1 : 1 / size;
  }

  Value size_;
  Value mask_limit_;
  Value bound_;
  Value least_reach_;
  Value most_;
  std::uint64_t seed_;
};

// The type in which a stored number is moved.
template <typename Stored>
using Widened = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Its bits order as the magnitudes do, with NaN above all.
template <typename Value>
GRADAUDIT_SHARED std::uint32_t magnitude_bits(Value value) {
  return bits_as<std::uint32_t>(static_cast<float>(value)) & 0x7FFFFFFFU;
}

}  // namespace gradaudit
