// Jitters the results of a C++ loop's ops, as a dispatch mode does for Python's.
#pragma once

#include <optional>

#include "src/run_plan.h"

namespace gradaudit {

// In force for one step, on this thread and on autograd's. Without a jitter it does nothing.
class Jittering {
 public:
  Jittering(const std::optional<Jitter>& jitter, int step);
  ~Jittering();
  Jittering(const Jittering&) = delete;
  Jittering& operator=(const Jittering&) = delete;

 private:
  bool active_;
};

}  // namespace gradaudit
