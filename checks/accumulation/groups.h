// Parameters of one step that may each have a weight of their own, as with several optimizers.
#pragma once

#include <vector>

#include "checks/accumulation/window.h"

namespace gradaudit {

using Groups = std::vector<std::vector<Window>>;

// Those that gather between the same two updates, as each of a GAN's networks does. Parameters that
// the runs update unequally often are left out.
Groups by_turn(const std::vector<Window>& windows, const std::vector<Window>& wholes);

// Those with as many micro-batches, whose sums are about the same multiple of the whole batch's.
// Small parameters are left out, since rounding may give them any multiple.
Groups by_multiple(const std::vector<Window>& windows, const std::vector<Window>& wholes);

// How far the multiples within such a group may lie apart.
inline constexpr double kGroupWidth = 0.1;

}  // namespace gradaudit
