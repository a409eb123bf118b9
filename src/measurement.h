// What an eager run that went on from a candidate's anchors found at one of them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "src/dtype.h"
#include "src/site.h"

namespace gradaudit {

// How far a tensor is from what a wider type computes from the same anchors, as shares of that.
struct Deviation {
  double error = 0;   // In the L2 norm.
  double scale = 0;   // Its part along the true tensor, with a sign.
  double row = 0;     // In the worst row,
  double column = 0;  // and the worst column.
};

// The rows, columns or elements in which the candidate is off by far more than eager is in any.
struct Outliers {
  std::vector<std::int64_t> indices;  // The first of them.
  std::int64_t count = 0;
  double share = 0;              // Of all.
  double rest = 0;               // The tensor's error without them.
  std::optional<double> factor;  // If they are a multiple of the true values.
};

// What lies between a tensor and the anchors that it comes from. Each is less telling than the
// last.
enum class Trail : std::uint8_t {
  Plain,
  Opaque,   // A kernel whose rounding could not be measured.
  Kinked,   // A test of a sign, as in a ReLU's backward, which a compiler may compute anew.
  Fragile,  // Any other choice that rounding can tip, such as an expert's.
};

struct Measurement {
  int step = 0;
  Site site;
  int occurrence = 0;  // Among the candidate's records of that site in the step.

  Trail trail = Trail::Plain;
  // Whether more rounding may lie on that way than was measured, or that of many modules.
  bool is_far = false;
  double eps = 0;           // Of its type, as a share of what is measured.
  double coarsest_eps = 0;  // Of all that the run has computed in, TF32 too.
  bool is_comparable = true;
  bool is_copy = false;       // It is equal to its anchor, and no op has rounded it.
  bool is_of_change = false;  // For state: the step's change of it is what is measured.
  bool was_replaced = false;  // For an input: the run went on with other values than its own.
  bool is_trusted = false;    // It comes from an update that ran once, so nothing was measured.

  Deviation candidate;
  Deviation eager;
  Outliers rows;
  Outliers columns;
  Outliers elements;

  // How large what is measured is beside the tensor, which has that type.
  [[nodiscard]] double share_of_whole(DType dtype) const {
    return is_of_change ? info(dtype).eps / eps : 1;
  }
};

}  // namespace gradaudit
