// Asks for runs of the user's loop.
#pragma once

#include <functional>
#include <memory>

#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

// Runs the loop once, from the config's seed. A reference run that fails throws; a candidate run
// that fails returns its finished steps and the failure.
using Runner = std::function<Trace(const RunPlan& plan)>;

using TracePtr = std::shared_ptr<const Trace>;

class Runs {
 public:
  enum class Tapes : std::uint8_t { Possible, Impossible };

  // For stored traces: no run may be asked for.
  Runs() = default;
  Runs(Runner runner, Tapes tapes) : runner_(std::move(runner)), tapes_(tapes) {}

  [[nodiscard]] bool can_run() const { return runner_ != nullptr; }
  [[nodiscard]] bool can_tape() const { return tapes_ == Tapes::Possible; }

  // A run that overflows the probe log is repeated with a larger one, which later runs get too.
  TracePtr run(RunPlan plan);

  // For all later reference runs.
  void set_variant(Variant variant) { variant_ = std::move(variant); }

 private:
  Runner runner_;
  Tapes tapes_ = Tapes::Impossible;
  Variant variant_;
  LogLimits limits_;
};

}  // namespace gradaudit
