// Decides whether two records agree.
#pragma once

#include <cstdint>

#include "src/config.h"
#include "src/record.h"

namespace gradaudit {

enum class Mismatch : std::uint8_t {
  None,
  Values,
  Nonfinite,  // The NaNs and infinities are not the same.
  Shape,
  DType,
  OnlyInReference,
  OnlyInCandidate,
};

struct Judgement {
  Mismatch mismatch = Mismatch::None;
  bool bitwise = false;
  double error = 0;  // The L2 error over the reference's L2 norm.
  double limit = 0;  // The error of that kind which the tolerance lets pass.
  // Set if fingerprints could not decide, and no values were kept. `mismatch` is a best guess.
  bool needs_values = false;
};

Judgement judge(const Record& reference, const Record& candidate, const Tolerance& tolerance);

}  // namespace gradaudit
