// What a probe keeps of a tensor: enough to decide equality and to estimate distances.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "src/sums.h"

namespace gradaudit {

using Sketch = std::array<double, kBuckets>;

// Its copies share one sketch: a tensor is often seen at several sites, and a sketch is most of a
// record. It is all zeros by default.
class SharedSketch {
 public:
  SharedSketch() = default;
  explicit SharedSketch(const Sketch& sketch) : sketch_(std::make_shared<const Sketch>(sketch)) {}

  const Sketch& operator*() const {
    static constexpr Sketch kZeros{};
    return sketch_ ? *sketch_ : kZeros;
  }

 private:
  std::shared_ptr<const Sketch> sketch_;
};

// It depends on logical values alone, not on strides, alignment or the device. A complex element
// counts as two scalars. Mask values, such as -1e9, are kept apart because they would drown all
// else in a norm or a sketch.
struct Fingerprint {
  std::uint64_t hash = 0;  // Of all values and their positions; it alone decides equality.
  std::uint64_t nonfinite_hash = 0;  // Of the NaNs and infinities.
  std::uint64_t mask_hash = 0;       // Of the mask values.
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  std::uint64_t masked = 0;
  double norm = 0;                  // L2, of the finite values.
  double unmasked_norm = 0;         // The same without mask values.
  double largest = 0;               // The largest finite magnitude.
  SharedSketch sketch;              // Signed sums of the finite values that are no masks.
  std::vector<double> mask_sketch;  // The same of mask values; empty without any.

  [[nodiscard]] std::uint64_t nonfinite() const { return nans + infinities; }
  [[nodiscard]] bool is_zero() const { return largest == 0 && nonfinite() == 0; }

  // The sketch of all finite values, which is linear in the tensor.
  [[nodiscard]] Sketch whole_sketch() const;
};

Fingerprint finish(const Sums& sums);

struct Distance {
  double error = 0;  // Estimates the L2 norm of the difference.
  double scale = 0;  // The reference's L2 norm over the same values.

  [[nodiscard]] double relative() const { return error == 0 ? 0 : error / scale; }
};

// Compares finite values. Mask values count only where the two tensors differ in them.
Distance distance(const Fingerprint& reference, const Fingerprint& candidate);

// How far the norms are apart, over the same values.
double norm_change(const Fingerprint& reference, const Fingerprint& candidate);

// Safe from overflow and underflow; infinite if any value is not finite.
double l2_norm(std::span<const double> values);

}  // namespace gradaudit
