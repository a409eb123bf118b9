// What the checker asks of one run of the user's loop.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "src/log.h"
#include "src/site.h"

namespace gradaudit {

enum class Role : std::uint8_t {
  Reference,
  Candidate,
  Bare,  // The candidate without probes: only state, results and surviving gradients are read.
};

struct RunPlan {
  Role role = Role::Reference;
  std::string purpose;           // For the progress display.
  std::optional<int> last_step;  // Stop after it, even if the config goes on.
  std::set<Site> keep;           // Sites whose values are wanted,
  std::optional<int> keep_step;  // at this step alone, if one is given.
  LogLimits limits;
};

}  // namespace gradaudit
