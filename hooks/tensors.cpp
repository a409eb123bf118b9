#include "hooks/tensors.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <array>

namespace gradaudit {
namespace {

constexpr auto kScalarTypes = static_cast<std::size_t>(at::ScalarType::NumOptions);

// Matched by name, so that types which only newer releases have need no conditional code.
const std::array<std::optional<DType>, kScalarTypes>& dtypes() {
  static const auto table = [] {
    std::array<std::optional<DType>, kScalarTypes> found;
    for (std::size_t i = 0; i < static_cast<std::size_t>(at::ScalarType::Undefined); ++i) {
      found.at(i) = dtype_named(c10::getDtypeNames(static_cast<at::ScalarType>(i)).first);
    }
    return found;
  }();
  return table;
}

std::optional<DType> dtype_of(const at::Tensor& tensor) {
  return dtypes().at(static_cast<std::size_t>(tensor.scalar_type()));
}

// While torch.compile traces, tensors are subclasses that stand for plain ones.
bool is_tracing() {
  using Key = c10::impl::TorchDispatchModeKey;
  return std::ranges::any_of(std::array{Key::FAKE, Key::FUNCTIONAL, Key::PROXY}, [](Key key) {
    return c10::impl::TorchDispatchModeTLS::get_mode(key).has_value();
  });
}

}  // namespace

std::optional<std::string> why_unreadable(const at::Tensor& tensor) {
  using c10::DispatchKey;
  const c10::DispatchKeySet transformed(
      {DispatchKey::Batched, DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper});
  if (tensor.key_set().has_any(transformed)) return "a tensor under vmap or torch.func";
  if (tensor.is_nested()) return "a nested tensor";
  if (tensor.key_set().has(DispatchKey::Python) && !is_tracing()) return "a tensor subclass";
  if (tensor.is_mkldnn()) return "a oneDNN tensor";
  if (tensor.layout() != at::kStrided) return "a sparse tensor";
  if (!tensor.is_cpu() && !tensor.is_cuda()) return "a tensor on " + tensor.device().str();
  if (!dtype_of(tensor)) return std::string("a tensor of ") + c10::toString(tensor.scalar_type());
  if (!is_tracing() && !tensor._is_zerotensor() && tensor.numel() > 0 &&
      tensor.storage().nbytes() == 0) {
    return "a tensor whose storage was freed";
  }
  return std::nullopt;
}

bool is_lazy(const at::Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
}

StorageId storage_id(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? reinterpret_cast<StorageId>(storage.unsafeGetStorageImpl()) : kNoStorage;
}

View view_of(const at::Tensor& tensor) {
  const std::optional<DType> dtype = dtype_of(tensor);
  if (!dtype) throw std::invalid_argument("probes cannot read a tensor of this dtype");
  const at::IntArrayRef shape = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  return {tensor.const_data_ptr(),
          *dtype,
          {shape.data(), shape.size()},
          {strides.data(), strides.size()}};
}

at::Tensor tensor_of(const Record& record) {
  const auto type = std::ranges::find(dtypes(), record.dtype) - dtypes().begin();
  at::Tensor tensor = at::empty(record.shape, at::dtype(static_cast<at::ScalarType>(type)));
  std::ranges::copy(*record.values, static_cast<std::byte*>(tensor.mutable_data_ptr()));
  return tensor;
}

at::Tensor bytes_of(const Record& record) {
  const bool is_lent = record.lent != nullptr;
  const at::Device device =
      is_lent ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(record.device)) : at::kCPU;
  const auto size =
      static_cast<std::int64_t>(element_count(record.shape) * info(record.dtype).size);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): torch has no constant tensors.
  auto* data = const_cast<std::byte*>(is_lent ? record.lent : record.values->data());
  return at::from_blob(
      data, {size}, [held = record.values](void*) {}, at::dtype(at::kByte).device(device));
}

cuda::Stream current_stream(int device) {
  const c10::Device cuda(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(cuda).native_handle();
}

void end_pinned_allocation_to_pool(std::pair<std::uint64_t, std::uint64_t> pool) {
  at::getHostAllocator(at::kCUDA)->end_allocate_to_pool({pool.first, pool.second});
}

}  // namespace gradaudit
