// Models that take another path when they find themselves captured, as transformers' do.
#pragma once

#include <optional>

#include "checks/report/report.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

struct CapturePath {
  Finding note;
  double sensitivity = 0;  // Of the comparison of the two paths.
};

// For a pass that needed no more than to know that the model asked.
std::optional<Finding> asked_note(const Facts& candidate);

// If that path explains a difference, and gives the usual path's results when both run eagerly,
// it becomes the reference in `parity` and in later runs. The graph is then again held to every
// bit, where noise runs alone would loosen the whole audit.
std::optional<CapturePath> follow_capture_path(const Config& config, Runs& runs, Parity& parity);

}  // namespace gradaudit
