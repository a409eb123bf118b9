// Runs the kernels of noise runs on a tensor's own device.
#pragma once

#include "src/shake.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Both take a readable tensor of a 16-bit type, floats or doubles, whose memory holds its values.

// Raises the two numbers, which start at 0 and lie on that device. Either may be null.
void survey(const at::Tensor& tensor, float* has_fraction, float* largest);

void shake(const at::Tensor& tensor, const Shake& settings);

}  // namespace gradaudit
