#include "shield/tracer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <iostream>
#include <map>
#include <optional>
#include <utility>

#include "shield/calls.h"
#include "shield/error.h"
#include "shield/redirect.h"

namespace gradaudit::shield {
namespace {

constexpr std::uintptr_t kOptions = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD |
                                    PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                                    PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;
constexpr int kCallStop = SIGTRAP | 0x80;
constexpr Call kAllocation{
    SYS_mmap, {0, 2 * PATH_MAX, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, ~0ULL, 0}};

struct State {
  std::uint64_t buffer = 0;    // Memory in the thread's process, for the paths that it is given.
  std::optional<Call> asked;   // What it called, while something else runs instead.
  bool is_past_entry = false;  // Of that other call.
};

class Tracer {
 public:
  explicit Tracer(const Overlay& overlay) : overlay_(overlay) {}

  int follow(pid_t first) {
    std::optional<int> outcome;
    int status = 0;
    for (pid_t id = 0; (id = waitpid(-1, &status, __WALL)) > 0;) {
      if (!WIFSTOPPED(status)) {
        threads_.erase(id);
        if (id != first || outcome) continue;
        outcome = status;
        for (const auto& [other, state] : threads_) kill(other, SIGKILL);
      } else if (outcome) {
        kill(id, SIGKILL);
      } else {
        resume(id, status);
      }
    }
    if (!outcome) fail(errno, "waitpid");
    return *outcome;
  }

 private:
  void resume(pid_t id, int status) {
    State& state = threads_[id];
    const int event = status >> 16;
    const int stop = WSTOPSIG(status);
    std::uintptr_t signal = 0;
    try {
      if (event == PTRACE_EVENT_SECCOMP) {
        begin_call(Thread(id), state);
      } else if (event == PTRACE_EVENT_EXEC) {
        std::uintptr_t former = id;
        ptrace(PTRACE_GETEVENTMSG, id, nullptr, &former);
        if (static_cast<pid_t>(former) != id) threads_.erase(former);
        state = {};
      } else if (event == PTRACE_EVENT_STOP && stop != SIGTRAP) {
        ptrace(PTRACE_LISTEN, id, nullptr, nullptr);  // Job control has stopped it.
        return;
      } else if (stop == kCallStop) {
        end_call(Thread(id), state);
      } else if (event == 0) {
        signal = stop;
      }
    } catch (const std::system_error&) {
      kill(id, SIGKILL);  // As a rule it is dying. If not, its call must not go on unchanged.
      return;
    }
    ptrace(state.asked ? PTRACE_SYSCALL : PTRACE_CONT, id, nullptr, signal);
  }

  void begin_call(Thread thread, State& state) const {
    const Redirection redirection = redirect(thread, overlay_);
    if (redirection.result) return thread.skip(*redirection.result);
    if (redirection.buffers.empty()) return;
    Call call = thread.call();
    state.asked = call;
    state.is_past_entry = false;
    if (state.buffer == 0) return thread.replace(kAllocation);
    std::uint64_t address = state.buffer;
    for (const auto& [position, bytes] : redirection.buffers) {
      thread.write(address, bytes);
      call.arguments[position] = address;
      address += bytes.size();
    }
    for (const auto& [position, number] : redirection.numbers) call.arguments[position] = number;
    thread.replace(call);
  }

  void end_call(Thread thread, State& state) {
    if (!state.asked) return;
    if (state.buffer == 0 && thread.result() == -ENOSYS) stops_at_entry_ = true;
    if (stops_at_entry_ && !std::exchange(state.is_past_entry, true)) return;
    if (state.buffer == 0 && thread.result() > 0) {
      state.buffer = thread.result();
      thread.start_again(*state.asked);
    } else {
      thread.put_back(state.asked->arguments);
    }
    state.asked.reset();
  }

  const Overlay& overlay_;
  std::map<pid_t, State> threads_;
  // Before Linux 4.8, and under gVisor, a call's entry is reported after seccomp's stop.
  bool stops_at_entry_ = false;
};

[[noreturn]] void end_as(int status) {
  if (WIFSIGNALED(status)) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(WTERMSIG(status), SIG_DFL);
    std::raise(WTERMSIG(status));
  }
  _exit(WEXITSTATUS(status));
}

}  // namespace

void fork_shielded(const std::string& store, const std::vector<std::string>& exempt) {
  try {
    std::array<int, 2> gate{};
    checked(pipe2(gate.data(), O_CLOEXEC), "pipe");
    const pid_t first = checked(fork(), "fork");
    if (first == 0) {
      close(gate[1]);
      char go = 0;
      if (read(gate[0], &go, 1) != 1) _exit(kCannotShield);
      close(gate[0]);
      install_filter();
      return;
    }
    std::signal(SIGINT, SIG_DFL);
    const Overlay overlay(store, exempt);
    checked(ptrace(PTRACE_SEIZE, first, nullptr, kOptions), "ptrace");
    checked(write(gate[1], "", 1), "write");
    end_as(Tracer(overlay).follow(first));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    _exit(kCannotShield);
  }
}

}  // namespace gradaudit::shield
