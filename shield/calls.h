// The system calls that name a file, and the filter that stops a process at them.
#pragma once

#include <cstdint>
#include <vector>

#include "shield/overlay.h"
#include "shield/thread.h"

namespace gradaudit::shield {

inline constexpr int kNoArgument = -1;

// One file of a call. `folder` and `path` are positions among its arguments.
struct Operand {
  int folder = kNoArgument;  // The descriptor at which a relative path starts.
  int path = kNoArgument;    // Without one, the call is about that descriptor's own file.
  Access access = Access::kLook;
  bool follows_link = true;
};

std::vector<Operand> operands_of(const Call& call);

// From here on, this process and all that it starts wait for their tracer at each such call.
void install_filter();

}  // namespace gradaudit::shield
