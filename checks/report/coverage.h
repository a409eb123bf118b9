// What an audit saw.
#pragma once

#include <string>
#include <vector>

#include "checks/compare/comparison.h"
#include "checks/report/gap.h"
#include "checks/report/sensitivity.h"

namespace gradaudit {

struct Coverage {
  bool has_loop = true;  // Or else one function was checked alone.
  int steps = 0;
  std::size_t sites = 0;
  std::size_t tensors = 0;
  int replays = 0;
  int ranks = 1;
  bool joins_ranks = false;  // Their shards were compared as whole tensors.
  std::vector<Gap> not_checked;
  std::set<std::string> changed;  // Each way in which the audited program was not the user's.
  std::vector<Site> one_sided;
  std::vector<WeakSite> weakest;
  std::vector<CheckedDerivative> derivatives;
  std::optional<double> bare_sensitivity;  // Absent without a bare run.
  Compilation compilation;  // Of the run without probes, which compiles what the user's would.
};

Coverage measure_coverage(const Trace& reference, const Trace& candidate,
                          const Comparison& comparison);

}  // namespace gradaudit
