#include "hooks/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <mutex>
#include <string_view>

#include "src/record.h"

namespace gradaudit {

std::uint64_t generator_mark(int gpu) {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(host.mutex());
  const at::Tensor state = host.get_state();
  const std::uint64_t mark = std::hash<std::string_view>()(
      {static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
  if (gpu == kHost) return mark;
  const auto index = static_cast<c10::DeviceIndex>(gpu);
  return mark + at::detail::getCUDAHooks().getDefaultGenerator(index).get_offset();
}

SavedGenerators::SavedGenerators(bool with_gpus) {
  const auto save = [this](at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    restores_.emplace_back([generator, state = generator.get_state()]() mutable {
      const std::scoped_lock again(generator.mutex());
      generator.set_state(state);
    });
  };
  save(at::detail::getDefaultCPUGenerator());
  const auto& gpus = at::detail::getCUDAHooks();
  for (c10::DeviceIndex index = 0; with_gpus && index < gpus.deviceCount(); ++index) {
    save(gpus.getDefaultGenerator(index));
  }
}

SavedGenerators::~SavedGenerators() {
  for (const auto& restore : restores_) restore();
}

}  // namespace gradaudit
