// The backends that a config can name. Python's `BACKENDS` has a class for each.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace gradaudit {

// What `run.capture` makes of a function.
enum class Capture : std::uint8_t { Nothing, Graph, Compiled };

struct Backend {
  std::string_view name;
  Capture capture;
};

inline constexpr auto kBackends = std::to_array<Backend>({
    {"auto", Capture::Graph},  // It stands for one of the next two, by the device.
    {"cuda_graph", Capture::Graph},
    {"replay", Capture::Graph},
    {"compile", Capture::Compiled},
    {"reduce-overhead", Capture::Compiled},
    {"eager", Capture::Nothing},
});

inline Capture capture_of(std::string_view backend) {
  const auto* found = std::ranges::find(kBackends, backend, &Backend::name);
  return found == kBackends.end() ? Capture::Nothing : found->capture;
}

}  // namespace gradaudit
