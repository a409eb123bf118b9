// Moves an op's results by a few ulps, as another kernel's rounding would.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace at {
class Tensor;
}

namespace gradaudit {

// Whether an op only moves, selects or draws numbers. `name` is like "addmm".
bool is_exact(std::string_view name);

// The spacing of the type that an op really computes this output in, which may be TF32.
double rounding_eps(std::string_view name, const at::Tensor& output);

// Changes `outputs` in place, so it is called below autograd. The
// same `seed` gives the same pattern, and with `mirrored` its negative.
void jitter(std::string_view name, const std::vector<at::Tensor>& inputs,
            const std::vector<at::Tensor>& outputs, std::uint64_t seed, bool mirrored,
            double least_eps);

}  // namespace gradaudit
