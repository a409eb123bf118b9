// Faults of which only final gradients and state are seen: those of the run without probes, and
// those against a whole batch. Their order is the optimizer's, and says nothing of where they
// began.
#pragma once

#include "checks/explain/explainer.h"

namespace gradaudit {

// A module's parameters get their gradients before its input does, but a wrong backward is told
// best at the input.
Root at_input_grad(const Root& root);

// Of the parameters that differ as the root does, the one that the backward reaches first.
Root nearest_the_loss(const Root& root, const Trace& reference);

// If the loss differs too in the run without probes, the fault is one of the forward.
void explain_by_loss(const Baseline& baseline, Runs& runs, Finding& finding);

// For a wrong forward in that run: names a hook that was registered after the compilation.
void explain_by_hooks(const Baseline& baseline, Explainer& explainer, Finding& finding);

}  // namespace gradaudit
