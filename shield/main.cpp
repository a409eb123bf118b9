// shield PARENT STORE [EXEMPT...] -- COMMAND...
//
// Runs the command so that all it changes in any file goes to the folder STORE. It ends as the
// command does, and when the process PARENT does.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <string>
#include <vector>

#include "shield/tracer.h"

int main(int count, char** words) {
  using gradaudit::shield::kCannotShield;
  try {
    const std::vector<std::string> all(words, words + count);
    const auto end = std::ranges::find(all, "--");
    if (end - all.begin() < 3 || all.end() - end < 2) {
      throw std::invalid_argument("usage: shield PARENT STORE [EXEMPT...] -- COMMAND...");
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (std::to_string(getppid()) != all[1]) return kCannotShield;
    const gradaudit::shield::Overlay overlay(all[2], {all.begin() + 3, end});
    const int status = run_shielded(words + (end - all.begin()) + 1, overlay);
    if (WIFSIGNALED(status)) {
      const rlimit no_core{};
      setrlimit(RLIMIT_CORE, &no_core);
      std::signal(WTERMSIG(status), SIG_DFL);
      std::raise(WTERMSIG(status));
    }
    return WEXITSTATUS(status);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return kCannotShield;
  }
}
