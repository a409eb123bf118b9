#include "hooks/parts.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include "hooks/tensors.h"
#include "src/cuda/device_log.h"

namespace gradaudit {
namespace {

// A gradient is no larger than its parameter, but a sparse activation may have no dense form that
// fits in memory.
constexpr std::int64_t kMostDenseElements = std::int64_t{1} << 26;

std::function<Parts(const at::Tensor&)>& subclass_reader() {
  static std::function<Parts(const at::Tensor&)> reader;
  return reader;
}

bool is_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

// Making a dense tensor may wait for the device.
bool is_captured(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return false;
  const int device = static_cast<std::uint8_t>(tensor.get_device());
  return cuda::capture_id(device, current_stream(device)) != 0;
}

}  // namespace

void set_subclass_reader(std::function<Parts(const at::Tensor&)> reader) {
  subclass_reader() = std::move(reader);
}

bool may_have_parts(const at::Tensor& tensor, Kind kind) {
  if (is_subclass(tensor)) return subclass_reader() != nullptr;
  if (!tensor.is_sparse() && !tensor.is_sparse_csr()) return false;
  const bool has_parameters_size =
      is_parameter_gradient(kind) || (kind == Kind::State && tensor.dense_dim() > 0);
  return (has_parameters_size || tensor.numel() <= kMostDenseElements) && !is_captured(tensor);
}

Parts parts_of(const at::Tensor& tensor) {
  if (is_subclass(tensor)) return subclass_reader()(tensor);
  const at::NoGradGuard no_graph;
  return {{"", tensor.to_dense()}};
}

}  // namespace gradaudit
