// Probes are ops of the dispatcher, so that op tapes and torch.compile see them:
//
//   gradaudit::observe(Tensor tensor, str name, int kind, int recorder, Tensor? unless) -> ()
//   gradaudit::observe_grad(Tensor tensor, str name, int recorder) -> ()
//
// The functions here do what those ops do, and tell the recorder of tensors that it cannot read.
// They go through the dispatcher only where that makes a difference.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "hooks/recorder.h"

namespace gradaudit {

// Records the tensor, unless the float in `unless` is nonzero when the probe runs.
void observe(const at::Tensor& tensor, const Site& site, RecorderId recorder,
             const at::Tensor* unless = nullptr);

// The same for many tensors, with few kernels. `sites` has one for each.
void observe_together(std::span<const at::Tensor> tensors, std::span<const Site> sites,
                      RecorderId id);

// Records the gradient that reaches a tensor that is no leaf, by a hook on the node that made it.
// An inserted node would forbid in-place ops on the tensor, and reorder sums of gradients.
void observe_grad(const at::Tensor& tensor, const std::string& name, RecorderId recorder);

// For a dispatch mode that has no use for probes: while it is the only one, they pass it by. This
// spans threads, as autograd does.
void hide_probes_from_only_mode(bool hidden);

}  // namespace gradaudit
