// The accumulation check, and its part in a parity audit. docs/accumulation.md gives the method.
#pragma once

#include <optional>
#include <vector>

#include "checks/explain/explainer.h"
#include "checks/report/report.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// The first fault of accumulation up to a step, in the candidate or against a whole-batch
// reference.
std::optional<Finding> find_accumulation_fault(const Parity& parity, int last_step,
                                               Explainer& explainer);

// For a parameter's gradient that differs in a parity audit: if the candidate's is not the sum of
// its contributions and the reference's is, adds the weights, and the cause if it has none yet.
void explain_by_sums(const Parity& parity, Explainer& explainer, Finding& finding);

// For gradients that differ from the whole batch's at any weights, if dropout makes them so.
std::optional<Obstacle> dropout_obstacle(Runs& runs, const Trace& reference, const Root& root);

// If no step had two micro-batches that could be checked.
std::optional<Obstacle> no_accumulation_obstacle(const Trace& reference, const Trace& candidate);

// If gradients are summed in a 16-bit type.
std::optional<Finding> accumulator_note(const Trace& candidate);

}  // namespace gradaudit
