// Tells whether random numbers were drawn.
#pragma once

#include <cstdint>

namespace gradaudit {

// It changes when the default generator of the CPU, or of that GPU, moves on. `gpu` may be kHost.
// It may not be called during a capture.
std::uint64_t generator_mark(int gpu);

}  // namespace gradaudit
