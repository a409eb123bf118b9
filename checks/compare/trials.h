// Judges a backward by trials of its forward.
#pragma once

#include <span>

#include "src/inquiry.h"

namespace gradaudit {

// So many trials, with two sizes of step, must show an error before it stands.
inline constexpr int kConfirmingTrials = 4;

struct Weighed {
  enum class Ruling : std::uint8_t {
    Agrees,
    Doubtful,  // Something is over its limit, and too few trials say so.
    Erratic,   // The trials contradict each other, as if the forward had no derivative.
    Wrong,
  };

  Ruling ruling = Ruling::Agrees;
  double error = 0;   // As a share of the larger side.
  double limit = 0;   // Infinite without trials.
  double factor = 1;  // The backward's claim over what the forward did.
};

Weighed weigh_trials(std::span<const Trial> trials, double floor);

}  // namespace gradaudit
