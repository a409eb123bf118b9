#include "hooks/reading.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "hooks/tensors.h"

namespace gradaudit {
namespace {

void on_torch_threads(std::int64_t count, const cpu::Work& work) {
  at::parallel_for(0, count, 1, work);
}

[[maybe_unused]] const bool has_platform = [] {
  set_platform({current_stream, on_torch_threads});
  return true;
}();

}  // namespace

void read_into(Recorder& recorder, const at::Tensor& tensor, const Site& site,
               const at::Tensor* unless, const std::function<void()>& before_reading) {
  ProbeCall call;
  call.site = site;
  call.requires_grad = tensor.requires_grad();
  if (tensor.is_cuda()) {
    call.device = static_cast<std::uint8_t>(tensor.get_device());
    call.stream = current_stream(call.device);
    call.origin.capture = cuda::capture_id(call.device, call.stream);
  }
  if (call.origin.capture == 0) call.origin = running_tape();

  const Keep keep = recorder.wants(site, call.origin);
  if (keep == Keep::Nothing) return;
  call.keep_values = keep == Keep::Values || keep == Keep::Anchor;
  call.is_anchor = keep == Keep::Anchor;
  if (unless != nullptr) {
    TORCH_CHECK(unless->device() == tensor.device() && unless->numel() == 1,
                "a probe's flag must be one number on the device of its tensor");
    call.unless = unless->const_data_ptr<float>();
  }
  const bool needs_copy = tensor.dim() > kMaxViewDims;
  std::shared_ptr<const Placement> placement = recorder.placement_of(site);
  if (before_reading) {
    call.may_wait = tensor.is_cuda() && !needs_copy && !call.keep_values && !placement;
    if (!call.may_wait) before_reading();
  }
  const at::Tensor copy = needs_copy ? tensor.contiguous() : at::Tensor();
  call.view = view_of(needs_copy ? copy : tensor);
  recorder.append(call);
  if (!placement) return;
  call.placement = std::move(placement);
  call.keep_values = call.is_anchor = false;
  recorder.append(call);
}

}  // namespace gradaudit
