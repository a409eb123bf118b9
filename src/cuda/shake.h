// The kernels of noise runs. This header needs no CUDA: a build without it links absent.cpp.
#pragma once

#include "src/cuda/device_log.h"
#include "src/shake.h"
#include "src/view.h"

namespace gradaudit::cuda {

// Both take a view of a 16-bit type, floats or doubles, and run on the current device.

// Raises the two numbers, which start at 0. Either may be null.
void survey(const View& view, float* has_fraction, float* largest, Stream stream);

// Writes to the view.
void shake(const View& view, const Shake& settings, Stream stream);

}  // namespace gradaudit::cuda
