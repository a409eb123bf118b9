// An autograd node that observes the gradient of one use of a tensor.
#pragma once

#include <string>

#include "src/recorders/recorder.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// A view of `tensor`. The gradient that reaches the view is observed, and passed on unchanged.
at::Tensor branch(const at::Tensor& tensor, const std::string& name, RecorderId recorder);

}  // namespace gradaudit
