// What activations show of how a batch was split.
#pragma once

#include "checks/explain/explainer.h"

namespace gradaudit {

// Whether final gradients were compared in that step, and all agree. Then no way of splitting the
// batch explains what else differs there.
bool gradients_agree(const Root& root);

// Whether modules were seen to return in parts what they return for the whole batch, and none else.
bool outputs_agree(const Step& whole, const Step& split);

// The first module that is given the same values in both runs, split or not, and returns others.
std::optional<std::string> mixing_module(const Config& config, const Step& whole, const Step& split,
                                         const std::set<std::string>& batch_norms);

// If some samples of the whole batch never reach the model or its backward.
MaybeDiagnosis lost_samples(const Baseline& baseline, int step);

// For what differs from the whole batch's at any weights: names samples that are missing, or a
// layer that mixes them or changes between them.
void explain_by_batches(const Config& config, const Baseline& baseline, Explainer& explainer,
                        const Root& root, Finding& finding);

}  // namespace gradaudit
