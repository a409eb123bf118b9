// The micro-batches that one update of one parameter gathers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "src/trace.h"

namespace gradaudit {

// How `.grad` after a backward relates to what it held before, and to the contribution.
enum class Link : std::uint8_t {
  Adds,
  CarriesOver,  // The first micro-batch found a gradient there.
  Replaces,
  Doubles,  // `.grad` was the contribution's own memory, so it was added to itself.
  Other,
};

struct MicroBatch {
  const Record* contribution = nullptr;
  const Record* sum = nullptr;
  Link link = Link::Adds;
};

// It points into a trace.
struct Window {
  std::string name;
  std::vector<MicroBatch> batches;    // Never empty.
  const Record* final = nullptr;      // At the update, or what the step left without an optimizer.
  const Record* left_over = nullptr;  // What the step before left in `.grad`.

  // The first micro-batch that was not simply added; -1 if there is none.
  [[nodiscard]] int first_break() const;
};

// In the order of their parameters' first contributions. Windows with NaNs or infinities, as a
// GradScaler skips them, are left out.
std::vector<Window> find_windows(const Trace& trace, const Step& step);

// The share of a window's exact sum that its accumulator lost by rounding.
double rounding_loss(const Window& window);

}  // namespace gradaudit
