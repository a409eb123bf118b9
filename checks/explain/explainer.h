// Explains a fault, with further runs: for its values, and for op tapes.
#pragma once

#include <map>

#include "checks/explain/diagnosis.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

class Explainer {
 public:
  // `baseline` may be compared again between calls, but keeps its traces.
  Explainer(Runs& runs, const Baseline& baseline) : runs_(runs), baseline_(baseline) {}

  // Whether there is evidence of a fault of the capture, which counts however small its effect.
  bool is_certain(const Root& root);

  Finding explain(const Root& root);

  // Announces the runs that `explain` will ask for, also if input gradients are yet to come.
  void expect(const Root& root, bool with_input_grads = false) const;

  // The ops of a step and the one before; null if the runner cannot tape them. A new run may
  // keep the values of `fault` too.
  const Tape* tape(Role role, int step, const Outcome* fault = nullptr);

 private:
  const TracePtr& taped(Role role, int step, const Outcome* fault);
  MaybeDiagnosis diagnose(const Root& root);
  [[nodiscard]] MaybeDiagnosis read_records(const Root& root) const;
  bool add_values(const Root& root, Finding& finding);

  Runs& runs_;
  const Baseline& baseline_;
  std::map<std::pair<Role, int>, TracePtr> taped_;
};

}  // namespace gradaudit
