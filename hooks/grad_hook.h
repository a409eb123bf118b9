// The hook that observes a gradient on its way into an autograd node.
#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <utility>

#include "hooks/ops.h"

namespace gradaudit {

// It keeps no gradient: autograd copies one that has another owner, which hides aliasing bugs.
class GradHook final : public torch::autograd::FunctionPreHook {
 public:
  GradHook(Site site, RecorderId recorder, std::size_t output)
      : site_(std::move(site)), recorder_(recorder), output_(output) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    if (grads.at(output_).defined()) observe(grads[output_], site_, recorder_);
    return grads;
  }

  // Compiled autograd traces only Python's hooks, and throws for one that does not say so.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

 private:
  Site site_;
  RecorderId recorder_;
  std::size_t output_;
};

}  // namespace gradaudit
