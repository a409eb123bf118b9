// Puts a process under ptrace, with the file calls of all that it starts redirected.
#pragma once

#include <string>
#include <vector>

namespace gradaudit::shield {

// The exit status where no process could be put under the shield. Standard error says why.
inline constexpr int kCannotShield = 125;

// Forks, and returns only in the child, whose changes to any file go to the folder `store`. This
// process traces the child, and ends as it does. Whatever the child started ends with either.
void fork_shielded(const std::string& store, const std::vector<std::string>& exempt);

}  // namespace gradaudit::shield
