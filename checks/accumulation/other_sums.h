// Gradients that a loop gathers in another way than by a plain sum, on purpose.
#pragma once

#include <set>
#include <string>

#include "checks/accumulation/window.h"

namespace gradaudit {

// Parameters whose broken sum ends at the whole batch's gradient, far nearer than the break would
// leave it.
std::set<std::string> summed_otherwise(const std::vector<Window>& windows,
                                       const std::vector<Window>& wholes);

// Whether some elements of `.grad` are zeroed after every micro-batch, the last too, as for
// pruning.
bool is_masked(const Window& window);

// Whether `.grad` is multiplied by k / (k + 1) before micro-batch k.
bool is_running_mean(const Window& window);

// Whether the step updates other tensors than these parameters, and `.grad` is emptied after each
// micro-batch, as under ZeRO.
bool is_summed_elsewhere(const std::vector<Window>& windows, const Step& step, const Facts& facts);

}  // namespace gradaudit
