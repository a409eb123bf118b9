// Decides what becomes of one system call.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "shield/overlay.h"
#include "shield/thread.h"

namespace gradaudit::shield {

struct Redirection {
  std::optional<std::int64_t> result;  // Then the kernel does not see the call.
  std::map<int, std::string> buffers;  // What these arguments point to instead.
  std::map<int, std::uint64_t> numbers;
};

Redirection redirect(const Thread& thread, const Overlay& overlay);

}  // namespace gradaudit::shield
