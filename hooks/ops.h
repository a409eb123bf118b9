// Probes are ops of the dispatcher, so that op tapes and torch.compile see them:
//
//   gradaudit::observe(Tensor tensor, str name, int kind, int recorder, Tensor? unless) -> ()
//   gradaudit::observe_grad(Tensor tensor, str name, int kind, int recorder) -> ()
//
// The functions here do what those ops do, and tell the recorder of tensors that it cannot read.
// They go through the dispatcher only where that makes a difference.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <utility>

#include "src/recorders/recorder.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Records the tensor, unless the float in `unless` is nonzero when the probe runs.
void observe(const at::Tensor& tensor, const Site& site, RecorderId id,
             const at::Tensor* unless = nullptr);

using Sighting = std::pair<at::Tensor, Site>;

// The same for many tensors, with few kernels. `wait` is called once before any of them is read,
// and as late as can be, so that the host does its part while the GPU is still busy.
void observe_together(std::span<const Sighting> all, RecorderId id,
                      std::function<void()> wait = {});

// Records the gradient that reaches a tensor that is no leaf, by a hook on the node that made it.
// An inserted node would forbid in-place ops on the tensor, and reorder sums of gradients.
void observe_grad(const at::Tensor& tensor, const Site& site, RecorderId id);

// For a dispatch mode that has no use for probes: while it is the only one, they pass it by. This
// spans threads, as autograd does.
void hide_probes_from_only_mode(bool hidden);

}  // namespace gradaudit
