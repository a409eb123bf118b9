// The reference, the probed candidate and the bare candidate, compared.
#pragma once

#include <optional>
#include <string>

#include "checks/compare/comparison.h"
#include "checks/report/casebook.h"
#include "checks/runs/runs.h"

namespace gradaudit {

// What a front knows of the loops before any has run.
struct Loops {
  bool has_other_reference = false;  // Whether the reference is another loop.
  bool is_script = false;            // Whether the candidate is.
  // How much a run may keep for local judging. 0 if the runner cannot keep or follow anchors.
  std::uint64_t anchor_bytes = 0;
  bool joins_ranks = false;  // Whether a trace is that of all ranks together.
  double least_error = 0;    // If the runner takes smaller ones for none.

  // Whether the reference and the candidate may have other code, by what one of their runs did.
  [[nodiscard]] bool may_differ(const Facts& facts) const {
    return has_other_reference || facts.asked_role;
  }
};

// One candidate run and its comparison with the reference.
struct Side {
  Role role = Role::Candidate;
  TracePtr trace;
  Comparison comparison;
  Local local;
  std::optional<Anchoring> kept;  // What that run has left in the audit's files.
  std::string local_failure;      // What ended a run of local judging, if anything did.
  bool trusts_updates = true;     // Until one turns out not to be eager's own.
};

// The first place at which the reference differs from itself by more than rounding.
struct Unrepeated {
  int step = 0;
  bool before_step = false;
  Site site;
};

struct Baseline {
  Loops loops;
  RunPlan reference_plan;  // Later runs start from copies of these two.
  RunPlan probed_plan{.role = Role::Candidate};
  std::set<std::string> writes;  // For every plan with probes,
  bool has_input_grads = false;  // and so is this.
  std::set<Site> keep;           // Of the runs that are compared.
  bool notes_layers = false;
  TracePtr reference;
  Side probed;
  Side bare{Role::Bare, std::make_shared<Trace>()};  // Empty unless `has_bare`.
  bool has_bare = false;
  Pairing pairing;
  Noise noise;                // Empty while `auto` is read as `exact`.
  std::string noise_failure;  // What ended a noise run early, if anything did.
  TracePtr rerun;             // Of the reference as it is, once a difference has called for one.
  std::optional<Unrepeated> unrepeated;
  std::optional<Obstacle> other_data;  // With it, no run was made after the first two.
  // If the reference follows the path that the model takes when captured: that of the comparison
  // with its usual path.
  std::optional<double> path_sensitivity;
  std::vector<TracePtr> replaced;  // A check may still be walking the steps of one.

  // The plan of one more run in that role.
  [[nodiscard]] RunPlan plan(Role role, std::string purpose) const;

  // The same for a run that is to be the reference or a side.
  [[nodiscard]] RunPlan full_plan(Role role, std::string purpose) const;

  // Compares any run of a candidate with the reference, as the side of that role is.
  [[nodiscard]] Comparison compare_as(const Config& config, const Side& side) const;

  // Compares both sides again.
  void compare(const Config& config);

  // Of the run that is most like the user's.
  [[nodiscard]] const Facts& unprobed_facts() const {
    return (has_bare ? bare : probed).trace->facts;
  }

  // With records missing, any difference may be an artefact.
  [[nodiscard]] std::uint64_t lost() const;

  [[nodiscard]] double sensitivity() const;
};

Baseline run_baseline(const Config& config, Loops loops, Runs& runs);

// A fault that is not a mere consequence of an earlier one.
struct Root {
  const Side* side;
  const Outcome* outcome;

  // Whether all before it is equal bit for bit, so that it inherits no rounding.
  [[nodiscard]] bool is_first_difference() const;
};

// The earlier of the two sides' first faults; the probed run's if they are in one step.
std::optional<Root> first_root(const Baseline& baseline);

// The first later fault of a site that stayed equal bit for bit through `step` and the next, and so
// does not depend on what went wrong there.
std::optional<Root> root_after(const Side& side, int step);

}  // namespace gradaudit
