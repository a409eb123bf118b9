// Captures a C++ function into an at::cuda::CUDAGraph.
#pragma once

#include <functional>

namespace gradaudit {

// False if gradaudit or libtorch was built without CUDA.
bool can_capture();

// The first `warmup` calls are eager. `on_replay` is called before each replay.
std::function<void()> graphed(std::function<void()> function, int warmup, int device,
                              std::function<void()> on_replay);

}  // namespace gradaudit
