#include "library/noise.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

#include "hooks/jitter.h"

namespace gradaudit {
namespace {

// The one key that libtorch leaves free for a mode written in C++. It lies above autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Only one audit runs at a time.
struct {
  std::atomic<std::uint64_t> step_seed;
  std::atomic<std::uint64_t> calls;
  std::atomic<bool> mirrored;
} current;

void collect(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (!value.isTensorList()) return;
  for (const at::Tensor& tensor : value.toTensorVector()) tensors.push_back(tensor);
}

void run_and_jitter(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops_stay(kKey);
  const c10::FunctionSchema& schema = op.schema();
  const std::size_t first = stack->size() - schema.arguments().size();
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    collect((*stack)[first + i], inputs);
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite() && !op.hasTag(at::Tag::inplace_view)) {
      collect((*stack)[first + i], outputs);
    }
  }
  op.callBoxed(stack);

  std::vector<at::Tensor> results;
  for (std::size_t i = first; i < stack->size(); ++i) collect((*stack)[i], results);
  std::ranges::copy_if(results, std::back_inserter(outputs), [&inputs](const at::Tensor& result) {
    return std::ranges::none_of(inputs, [&result](const at::Tensor& input) {
      return input.has_storage() && result.has_storage() && input.is_alias_of(result);
    });
  });
  if (outputs.empty()) return;
  // With a version counter of its own, so that autograd sees no change.
  for (at::Tensor& output : outputs) output = output.variable_data();
  const std::string_view name = schema.name();
  jitter(name.substr(name.rfind(':') + 1), inputs, outputs,
         c10::get_hash(current.step_seed.load(), ++current.calls), current.mirrored);
}

}  // namespace

Jittering::Jittering(const std::optional<Jitter>& jitter, int step)
    : active_(jitter && step >= jitter->first_step) {
  if (!jitter || !active_) return;
  current.step_seed = c10::get_hash(jitter->seed, step);
  current.calls = 0;
  current.mirrored = jitter->mirrored;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

Jittering::~Jittering() {
  if (active_) c10::impl::tls_set_dispatch_key_included(kKey, false);
}

// NOLINTBEGIN: torch's registration macros.
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_and_jitter>());
}
// NOLINTEND

}  // namespace gradaudit
