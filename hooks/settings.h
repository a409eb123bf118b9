// The arguments of a call that are no tensors, as Python would print them.
#pragma once

#include <vector>

#include "src/tape.h"

namespace gradaudit {

class Call;

std::vector<Setting> settings_of(const Call& call);

}  // namespace gradaudit
