// Gradients that are reduced across ranks. Sketches are linear, so they can be reduced too.
#pragma once

#include <deque>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checks/accumulation/window.h"

namespace gradaudit {

// What DDP leaves in `.grad` after each backward of one step.
class ReducedSums {
 public:
  ReducedSums(const Trace& trace, const Step& step);

  // The mean over a parameter's replicas of its `index`th accumulated_grad; nothing without any.
  [[nodiscard]] std::optional<Record> mean(std::string_view name, std::size_t index) const;

 private:
  std::unordered_map<std::string_view, std::vector<std::vector<const Record*>>> sums_;  // By rank.
};

// A step's windows. Where ranks end with the same gradient, the window has the micro-batches of
// them all, rank by rank, each over the number of ranks.
class PooledWindows {
 public:
  // `own` are this rank's windows of that step.
  PooledWindows(std::vector<Window> own, const Trace& trace, int step);
  PooledWindows(const PooledWindows&) = delete;
  PooledWindows& operator=(const PooledWindows&) = delete;
  ~PooledWindows() = default;

  [[nodiscard]] const std::vector<Window>& windows() const { return windows_; }
  [[nodiscard]] int ranks() const { return ranks_; }

 private:
  std::deque<Record> records_;  // The windows point into it.
  std::vector<Window> windows_;
  int ranks_ = 1;
};

}  // namespace gradaudit
