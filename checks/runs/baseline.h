// The reference, the probed candidate and the bare candidate, compared.
#pragma once

#include <vector>

#include "checks/compare/comparison.h"
#include "checks/runs/runs.h"

namespace gradaudit {

// One candidate run and its comparison with the reference.
struct Side {
  Role role = Role::Candidate;
  TracePtr trace;
  Comparison comparison;
};

struct Parity {
  TracePtr reference;
  Side probed;
  Side bare;
  Noise noise;                                   // Empty while `auto` is read as `exact`.
  std::function<void(Noise&)> add_stored_noise;  // In place of noise runs, for a stored trace.
  std::string noise_failure;                     // What ended a noise run early, if anything did.
};

Parity run_parity(const Config& config, Runs& runs);

// Compares the traces, without noise.
Parity compare_runs(const Config& config, TracePtr reference, TracePtr probed, TracePtr bare);

// Whether the first fault is one that noise runs might excuse.
bool may_be_rounding(const Config& config, const Parity& parity);

// Adds pairs of noise runs while they might excuse the first fault, and compares again.
void allow_for_rounding(const Config& config, Runs& runs, Parity& parity);

// A fault that is not a mere consequence of an earlier one.
struct Root {
  const Side* side;
  const Outcome* outcome;
};

// The earlier of the two sides' first faults; the probed run's if they are in one step.
std::optional<Root> first_root(const Parity& parity);

// The first later fault of a site that stayed equal bit for bit for a whole step after `root`, and
// so does not depend on it.
std::optional<Root> next_root(const Root& root);

}  // namespace gradaudit
