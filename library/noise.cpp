#include "library/noise.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/Synchronized.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <atomic>
#include <unordered_map>

#include "hooks/call.h"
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
  std::atomic<double> least_eps = 0;
  c10::Synchronized<std::unordered_map<c10::OperatorName, std::shared_ptr<Signature>>> signatures;
} current;

std::shared_ptr<const Signature> signature_of(const c10::OperatorHandle& op) {
  return current.signatures.withLock([&op](auto& known) {
    std::shared_ptr<Signature>& signature = known[op.operator_name()];
    if (!signature) signature = std::make_shared<Signature>(op);
    return signature;
  });
}

void run_and_jitter(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops_stay(kKey);
  const std::size_t first = stack->size() - op.schema().arguments().size();
  const auto top = [&] { return c10::ArrayRef<c10::IValue>(*stack).slice(first); };
  const Call call(signature_of(op), top().vec());
  op.callBoxed(stack);

  std::vector<at::Tensor> outputs = call.outputs(tensors_in(top()));
  if (outputs.empty()) return;
  // With a version counter of its own, so that autograd sees no change.
  for (at::Tensor& output : outputs) output = output.variable_data();
  jitter(call.op().name, call.tensors(), outputs,
         c10::get_hash(current.step_seed.load(), ++current.calls), current.mirrored,
         current.least_eps);
}

}  // namespace

Jittering::Jittering(const std::optional<Jitter>& jitter, int step)
    : active_(jitter && step >= jitter->first_step) {
  if (!jitter || !active_) return;
  current.step_seed = c10::get_hash(jitter->seed(), step);
  current.calls = 0;
  current.least_eps = jitter->least_eps;
  // An op may have been registered anew since.
  current.signatures.withLock([](auto& known) { known.clear(); });
  current.mirrored = jitter->mirrored();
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
