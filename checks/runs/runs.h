// Asks for runs of the user's loop.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

// Answers a plan with the trace of one run from the config's seed, or with nothing if it cannot
// make such a run. Where the plan is as written, a reference that fails throws. Any other run that
// fails returns its finished steps and the failure.
using Runner = std::function<std::optional<Trace>(const RunPlan& plan)>;

using TracePtr = std::shared_ptr<const Trace>;

class Runs {
 public:
  explicit Runs(Runner runner) : runner_(std::move(runner)) {}

  // Null if the runner cannot. A run that overflows the probe log is repeated with a larger one,
  // which later runs get too.
  TracePtr run(RunPlan plan);

  // Has all later runs fed the batches of the next reference. False if that is so already.
  bool share_batches() { return !std::exchange(shares_batches_, true); }

 private:
  void grow_for(const Trace& overflowed);

  Runner runner_;
  LogLimits limits_;
  bool shares_batches_ = false;
};

}  // namespace gradaudit
