// Stands in for cuda_graph.cpp in a build without CUDA.
#include <stdexcept>

#include "library/cuda_graph.h"

namespace gradaudit {

bool can_capture() {
  return false;
}

// NOLINTBEGIN(performance-unnecessary-value-param)
std::function<void()> graphed(std::function<void()> /*function*/, int /*warmup*/, int /*device*/,
                              std::function<void()> /*on_replay*/) {
  throw std::logic_error("gradaudit was built without CUDA");
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace gradaudit
