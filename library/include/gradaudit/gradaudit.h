// gradaudit for C++ programs on libtorch. docs/cpp.md is its manual.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)

namespace gradaudit {

// One run of a training loop. `audit` makes these.
class Run {
 public:
  using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

  struct State;
  explicit Run(State& state) : state_(&state) {}

  [[nodiscard]] at::Device device() const;
  [[nodiscard]] bool is_reference() const;

  // Probes a torch::nn::Module's parameters, their gradients, and its buffers. `module` is a holder
  // such as torch::nn::Linear, or a shared pointer. Call it before any capture.
  template <typename Holder>
  void watch(Holder module, const std::string& prefix = "") {
    watch_tensors([module, lead = prefix.empty() ? prefix : prefix + "."] {
      NamedTensors found;
      for (const auto& group : {module->named_parameters(), module->named_buffers()}) {
        for (const auto& item : group) found.emplace_back(lead + item.key(), item.value());
      }
      return found;
    });
  }

  // Probes the tensors that `list` returns. It is called around every step.
  void watch_tensors(std::function<NamedTensors()> list);

  // Probes one more tensor and its gradient, and returns it.
  at::Tensor probe(const at::Tensor& tensor, const std::string& name);

  // `function` itself in a reference run. In a candidate run, its first `warmup` calls are eager,
  // and the next is captured into an at::cuda::CUDAGraph that serves all later ones.
  std::function<void()> capture(std::function<void()> function);

  // Runs one iteration. It ends the loop, by an exception, once the config's steps are done.
  void step(const std::function<void()>& iteration);

 private:
  State* state_;
};

struct Result {
  std::string verdict;  // "pass", "fail" or "inconclusive".
  int exit_status = 0;  // 0, 1 or 3.
  std::string text;
  std::string json;
};

using Loop = std::function<void(Run&)>;

// `config` is a YAML file, or empty for the defaults. Throws std::invalid_argument for a bad config
// or a wrong use, and passes on what the reference loop throws.
Result audit(const Loop& train, const std::filesystem::path& config = {},
             const Loop& reference = nullptr);

}  // namespace gradaudit

#pragma GCC visibility pop
