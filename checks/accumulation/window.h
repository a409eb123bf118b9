// The micro-batches that one update of one parameter gathers.
#pragma once

#include <cstdint>
#include <set>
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
  bool is_cleared = false;            // Its optimizer found zeros, or no gradient.
  int number = 0;                     // How many updates of this parameter the step made before,
  int turn = 0;                       // and of any parameter, as of the last micro-batch.

  // The first micro-batch that was not simply added; -1 if there is none.
  [[nodiscard]] int first_break() const;
};

// In the order of their parameters' first contributions. Windows with NaNs or infinities, as a
// GradScaler skips them, are left out, and so are those of parameters that nothing trains.
std::vector<Window> find_windows(const Trace& trace, const Step& step);

std::vector<Window> without(const std::set<std::string>& names, std::vector<Window> windows);

// The window of the same parameter and update among those of another run; null if there is none.
const Window* counterpart(const Window& window, const std::vector<Window>& others);

// What `.grad` held just before a micro-batch was added to it.
Sketch held_before(const MicroBatch& batch);

// Whether that is `factor` times `before`, up to one rounding in a type of this eps.
bool adds_to(const MicroBatch& batch, const Record& before, double factor, double eps);

// The share of a window's exact sum that its accumulator lost by rounding.
double rounding_loss(const Window& window);

}  // namespace gradaudit
