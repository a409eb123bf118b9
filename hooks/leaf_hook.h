// Probes on a leaf tensor, such as a parameter, which stay for every backward.
#pragma once

#include <memory>

#include "src/recorders/recorder.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Observes the gradient that arrives (for Grad and ParamGrad) or `.grad` after it was added (for
// AccumulatedGrad), until it is destroyed. It holds neither the tensor nor its AccumulateGrad node:
// a node made on another stream would invalidate a capture.
//
// The first hook that Python registers on a tensor replaces those of C++, so Python callers
// register and remove one beforehand.
class LeafHook {
 public:
  LeafHook(const at::Tensor& leaf, Site site, RecorderId recorder);
  ~LeafHook();
  LeafHook(const LeafHook&) = delete;
  LeafHook& operator=(const LeafHook&) = delete;

 private:
  struct Attachment;
  std::unique_ptr<Attachment> attachment_;
};

}  // namespace gradaudit
