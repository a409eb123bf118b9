// Tells whether a tensor has kept its values between two moments. It reads the memory itself, so it
// sees writes that autograd does not, and it waits for no device until it is asked.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "src/recorders/probe.h"

namespace at {
class Tensor;
}

namespace gradaudit {

// Of one tensor at one moment.
struct Sight {
  std::size_t number = 0;
  std::optional<Fingerprint> fingerprint;  // Once it is read.
};

// One thread calls it at a time, but others may while `wait` runs.
class Witness {
 public:
  using Label = std::size_t;

  // `wait` ends the work of all streams.
  explicit Witness(std::function<void()> wait);

  // Null if the tensor cannot be read.
  std::shared_ptr<Sight> see(const at::Tensor& tensor);
  void see_again(std::shared_ptr<Sight> first, const at::Tensor& tensor, Label label);

  // With the relative change of each, in the order in which they were first seen.
  std::vector<std::pair<Label, double>> take_changed();

 private:
  struct Pair {
    std::shared_ptr<Sight> first;
    std::shared_ptr<Sight> second;
    Label label = 0;
  };

  void read();

  std::function<void()> wait_;
  ProbeRecorder recorder_;
  std::size_t count_ = 0;
  std::vector<std::shared_ptr<Sight>> unread_;
  std::vector<Pair> pairs_;
};

}  // namespace gradaudit
