#include "hooks/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <atomic>
#include <string_view>

#include "hooks/grad_hook.h"
#include "hooks/parts.h"
#include "hooks/reading.h"
#include "hooks/tensors.h"

namespace gradaudit {
namespace {

void observe_kernel(const at::Tensor& tensor, std::string_view name, std::int64_t kind,
                    RecorderId id, const std::optional<at::Tensor>& unless) {
  TORCH_CHECK(kind >= 0 && kind <= static_cast<int>(Kind::SurvivingGrad), "no such kind: ", kind);
  // Compiled code calls this without the front below.
  const Site site{std::string(name), static_cast<Kind>(kind)};
  const auto recorder = find_recorder(id);
  if (recorder && !why_unreadable(tensor) && recorder->selects(site)) {
    read_into(*recorder, tensor, site, unless ? &*unless : nullptr);
  }
}

void attach_kernel(const at::Tensor& tensor, std::string_view name, std::int64_t kind,
                   RecorderId recorder) {
  if (const auto& node = tensor.grad_fn()) {
    // A tensor's hooks also run when autograd.grad stops at the node; the node's own do not.
    node->add_tensor_pre_hook(std::make_unique<GradHook>(
        Site{std::string(name), static_cast<Kind>(kind)}, recorder, tensor.output_nr()));
  }
}

void no_observe_kernel(const at::Tensor& /*tensor*/, std::string_view /*name*/,
                       std::int64_t /*kind*/, RecorderId /*recorder*/,
                       const std::optional<at::Tensor>& /*unless*/) {}

void no_attach_kernel(const at::Tensor& /*tensor*/, std::string_view /*name*/,
                      std::int64_t /*kind*/, RecorderId /*recorder*/) {}

template <typename Kernel>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

std::atomic<bool> only_mode_is_blind = false;

// The dispatcher shows a probe to modes, unwraps tensors, and makes the values of lazy ones.
bool needs_dispatcher(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrapped(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return c10::impl::TorchDispatchModeTLS::stack_len() > (only_mode_is_blind ? 1 : 0) ||
         tensor.key_set().has_any(kWrapped) || is_lazy(tensor);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as subclasses wrap each other.
void send(const at::Tensor& tensor, const Site& site, Recorder& recorder, RecorderId id,
          const at::Tensor* unless, const std::function<void()>& before_reading) {
  static const auto op = find_op<decltype(observe_kernel)>("gradaudit::observe");
  if (!recorder.selects(site)) return;
  if (const std::optional<std::string> what = why_unreadable(tensor)) {
    if (before_reading) before_reading();
    const Parts parts = may_have_parts(tensor, site.kind) ? parts_of(tensor) : Parts();
    if (parts.empty()) recorder.refuse(site, *what);
    for (const auto& [suffix, part] : parts)
      send(part, {site.name + suffix, site.kind}, recorder, id, unless, {});
  } else if (!needs_dispatcher(tensor)) {
    read_into(recorder, tensor, site, unless, before_reading);
  } else {
    if (before_reading) before_reading();
    op.call(tensor, site.name, static_cast<std::int64_t>(site.kind), id,
            unless != nullptr ? std::optional(*unless) : std::nullopt);
  }
}

}  // namespace

void observe(const at::Tensor& tensor, const Site& site, RecorderId id, const at::Tensor* unless) {
  if (const auto recorder = find_recorder(id)) send(tensor, site, *recorder, id, unless, {});
}

void observe_together(std::span<const Sighting> all, RecorderId id, std::function<void()> wait) {
  const auto recorder = find_recorder(id);
  if (!recorder) return;
  const std::function<void()> wait_once = [&wait] {
    if (const auto first = std::exchange(wait, nullptr)) first();
  };
  try {
    for (const auto& [tensor, site] : all) send(tensor, site, *recorder, id, nullptr, wait_once);
    wait_once();
  } catch (...) {
    recorder->flush();  // No read may wait until its tensor is gone.
    throw;
  }
  recorder->flush();
}

void observe_grad(const at::Tensor& tensor, const Site& site, RecorderId id) {
  const auto recorder = find_recorder(id);
  if (!recorder || !recorder->selects(site)) return;
  const std::optional<std::string> what = why_unreadable(tensor);
  if (what && !may_have_parts(tensor, site.kind)) {
    recorder->refuse(site, *what);
  } else {
    attach_kernel(tensor, site.name, static_cast<std::int64_t>(site.kind), id);
  }
}

void hide_probes_from_only_mode(bool hidden) {
  only_mode_is_blind = hidden;
}

// NOLINTBEGIN: torch's registration macros.
TORCH_LIBRARY(gradaudit, library) {
  library.def("observe(Tensor tensor, str name, int kind, int recorder, Tensor? unless) -> ()");
  library.def("observe_grad(Tensor tensor, str name, int kind, int recorder) -> ()");
}

TORCH_LIBRARY_IMPL(gradaudit, CompositeExplicitAutograd, library) {
  library.impl("observe", observe_kernel);
  library.impl("observe_grad", no_attach_kernel);
}

TORCH_LIBRARY_IMPL(gradaudit, Meta, library) {
  library.impl("observe", no_observe_kernel);
}

TORCH_LIBRARY_IMPL(gradaudit, Autograd, library) {
  library.impl("observe", torch::CppFunction::makeFallthrough());
  library.impl("observe_grad", attach_kernel);
}
// NOLINTEND

}  // namespace gradaudit
