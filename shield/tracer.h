// Runs a command under ptrace, with the file calls of all its processes redirected.
#pragma once

#include "shield/overlay.h"

namespace gradaudit::shield {

// The exit status where the command could not be started under the shield.
inline constexpr int kCannotShield = 125;

// Returns the command's wait status. Whatever it started is ended with it, or with this process.
int run_shielded(char** command, const Overlay& overlay);

}  // namespace gradaudit::shield
