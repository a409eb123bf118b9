// Finds the source lines of accumulation faults, on a tape of the candidate.
#pragma once

#include "checks/accumulation/weights.h"
#include "checks/explain/explainer.h"

namespace gradaudit {

// That of the last backward to reach the finding's parameter before its update, or else of the
// step's first. Nothing if the runner makes no tapes.
std::optional<Source> line_of_backward(const Finding& finding, Explainer& explainer);

// The line that wrote or dropped `.grad` just before the break.
std::optional<Source> line_of_break(const BrokenSum& broken, Explainer& explainer);

// The line that computes a module's output.
std::optional<Source> line_of_module(const std::string& name, int step, Explainer& explainer);

// The line that wrote the state last, if that was in this step.
std::optional<Source> line_of_state(const Site& site, int step, Explainer& explainer);

// The line that writes a tensor of the module between two of its calls.
std::optional<Source> line_between_calls(const std::string& name, int step, Explainer& explainer);

struct MovingState {
  Site site;
  std::optional<Source> source;
};

// State that is written after a step's first backward, and that a later backward depends on.
std::optional<MovingState> moving_state(int step, const Facts& facts, Explainer& explainer);

// The line that clips the finding's gradient.
std::optional<Source> line_of_clipping(Explainer& explainer, const Finding& finding);

// For a gradient that differs by a factor: if it is clipped while it carries a GradScaler's scale,
// says so. Returns whether it did.
bool explain_by_scaler(Explainer& explainer, Finding& finding);

}  // namespace gradaudit
