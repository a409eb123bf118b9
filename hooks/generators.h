// Tells whether random numbers were drawn.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace gradaudit {

// It changes when the default generator of the CPU, or of that GPU, moves on. `gpu` may be kHost.
// It may not be called during a capture.
std::uint64_t generator_mark(int gpu);

// Puts the default generators of the CPU and of all GPUs in use back as it found them.
class SavedGenerators {
 public:
  explicit SavedGenerators(bool with_gpus);
  ~SavedGenerators();
  SavedGenerators(const SavedGenerators&) = delete;
  SavedGenerators& operator=(const SavedGenerators&) = delete;

 private:
  std::vector<std::function<void()>> restores_;
};

}  // namespace gradaudit
