#include "hooks/shake.h"

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "hooks/tensors.h"
#include "src/cuda/shake.h"

namespace gradaudit {
namespace {

// Calls `visit(number, index)` until it returns false.
template <typename Stored, typename Visit>
void for_numbers(const Layout& layout, std::uint64_t index, std::uint64_t end, const Visit& visit) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a view cannot say that it is written.
  auto* data = static_cast<Stored*>(const_cast<void*>(layout.data));
  while (index < end) {
    std::uint64_t run = 0;
    std::int64_t offset = layout.offset(index, run);
    for (const std::uint64_t last = std::min(end, index + run); index < last; ++index) {
      if (!visit(data[offset], index)) return;
      offset += layout.strides[0];
    }
  }
}

template <typename Stored>
void survey_on_host(const Layout& layout, float* has_fraction, float* largest) {
  bool is_whole = has_fraction != nullptr && *has_fraction == 0;
  std::uint32_t most = 0;
  for_numbers<Stored>(layout, 0, layout.count, [&](Widened<Stored> value, std::uint64_t) {
    is_whole = is_whole && value == std::floor(value);
    most = std::max(most, magnitude_bits(value));
    return is_whole || largest != nullptr;
  });
  if (has_fraction != nullptr && !is_whole) *has_fraction = 1;
  if (largest != nullptr) *largest = bits_as<float>(most);
}

template <typename Stored>
void shake_on_host(const Layout& layout, const Shake& settings) {
  constexpr std::int64_t kGrain = 1 << 14;
  const Shaker<Widened<Stored>> shaker(settings);
  at::parallel_for(0, static_cast<std::int64_t>(layout.count), kGrain, [&](auto begin, auto end) {
    for_numbers<Stored>(layout, begin, end, [&](Stored& stored, std::uint64_t index) {
      stored = shaker(stored, index);
      return true;
    });
  });
}

}  // namespace

void survey(const at::Tensor& tensor, float* has_fraction, float* largest) {
  if (tensor.is_cuda()) {
    const c10::DeviceGuard on_its_device(tensor.device());
    cuda::survey(view_of(tensor), has_fraction, largest, current_stream(tensor.get_device()));
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "survey", [&] {
    survey_on_host<scalar_t>(scalar_layout(view_of(tensor)), has_fraction, largest);
  });
}

void shake(const at::Tensor& tensor, const Shake& settings) {
  View view = view_of(tensor);
  view.data = tensor.mutable_data_ptr();  // A lazy clone gets memory of its own.
  if (tensor.is_cuda()) {
    const c10::DeviceGuard on_its_device(tensor.device());
    cuda::shake(view, settings, current_stream(tensor.get_device()));
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "shake",
                                  [&] { shake_on_host<scalar_t>(scalar_layout(view), settings); });
}

}  // namespace gradaudit
