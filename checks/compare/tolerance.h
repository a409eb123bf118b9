// Decides whether two records agree.
#pragma once

#include <cstdint>

#include "src/config/config.h"
#include "src/record.h"

namespace gradaudit {

enum class Mismatch : std::uint8_t {
  None,
  Values,
  Nonfinite,  // The NaNs and infinities are not the same.
  Shape,
  DType,
  Device,
  RequiresGrad,
  OnlyInReference,
  OnlyInCandidate,
};

// The most that noise runs changed a record, at its step and the two next to it.
struct Wobble {
  double error = 0;        // As a share of its norm, or absolute if that is 0.
  double norm = 0;         // The change of its norm, likewise.
  bool erratic = false;    // Its shape, its NaNs and infinities or its very presence changed.
  bool nonfinite = false;  // It had NaNs or infinities in some run.
  double largest = 0;      // Its largest finite magnitude in any.
};

struct Judgement {
  Mismatch mismatch = Mismatch::None;
  bool bitwise = false;
  double error = 0;  // The L2 error over the reference's L2 norm.
  double limit = 0;  // The error of that kind which the tolerance lets pass.
  // Under `auto`, the relative change of the norm, if that alone is more than rounding explains.
  double drift = 0;
  // Set if fingerprints could not decide, and no values were kept. `mismatch` is a best guess.
  bool needs_values = false;
};

// Under `auto`, the relative change of a norm that is still put down to rounding.
double drift_limit(const Wobble& noise, DType dtype);

// Whether the candidate has a narrower floating-point type.
bool is_narrower(const Record& reference, const Record& candidate);

// `noise` is what noise runs showed of this record. Without it, `auto` means `exact`.
Judgement judge(const Record& reference, const Record& candidate, const Tolerance& tolerance,
                const Wobble* noise = nullptr, bool may_be_narrower = false);

}  // namespace gradaudit
