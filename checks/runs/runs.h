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

// Is told of a plan that will likely be asked for soon, so that a runner may begin it meanwhile.
using Herald = std::function<void(const RunPlan& plan)>;

using TracePtr = std::shared_ptr<const Trace>;

class Runs {
 public:
  explicit Runs(Runner runner, Herald herald = nullptr)
      : runner_(std::move(runner)), herald_(std::move(herald)) {}

  // Null if the runner cannot. A run that overflows the probe log is repeated with a larger one,
  // which later runs get too.
  TracePtr run(RunPlan plan);

  // It changes no result, and `run` need not follow.
  void expect(RunPlan plan) const;

  // Has all later runs fed the batches of the next reference. False if that is so already.
  bool share_batches() { return !std::exchange(shares_batches_, true); }

 private:
  void complete(RunPlan& plan) const;
  void grow_for(const Trace& overflowed);

  Runner runner_;
  Herald herald_;
  LogLimits limits_;
  std::size_t tape_records_ = RunPlan().tape_records;
  bool shares_batches_ = false;
};

}  // namespace gradaudit
