// Finds out whether a C++ loop's model draws random numbers.
#pragma once

#include <cstdint>

namespace gradaudit {

// For one step of an eager run, on this thread. It changes no call.
class DrawSearch {
 public:
  // `gpu` may be kHost.
  explicit DrawSearch(int gpu);
  ~DrawSearch();
  DrawSearch(const DrawSearch&) = delete;
  DrawSearch& operator=(const DrawSearch&) = delete;

  // Whether any were drawn since the first op on a tensor that requires a gradient. What comes
  // before that makes the batch.
  [[nodiscard]] bool found() const;

 private:
  int gpu_;
  std::uint64_t callback_;
};

}  // namespace gradaudit
