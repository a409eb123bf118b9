// Explains a fault, with further runs: for its values, and for op tapes.
#pragma once

#include <map>

#include "checks/explain/diagnosis.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

class Explainer {
 public:
  // `parity` may be compared again between calls, but keeps its traces.
  Explainer(const Config& config, Runs& runs, const Parity& parity)
      : config_(config), runs_(runs), parity_(parity) {}

  // Whether op tapes show a fault of the capture, which counts however small its effect.
  bool is_certain(const Root& root);

  Finding explain(const Root& root);

  // The ops of a step and the one before.
  const Tape& tape(Role role, int step);

 private:
  MaybeDiagnosis diagnose(const Root& root);
  void add_values(const Root& root, Finding& finding);

  const Config& config_;
  Runs& runs_;
  const Parity& parity_;
  std::map<std::pair<Role, int>, TracePtr> taped_;
};

}  // namespace gradaudit
