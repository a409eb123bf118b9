// Moves an op's results by a few ulps, as another kernel's rounding would.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace at {
class Tensor;
}

namespace gradaudit {

// `name` is the op's, like "addmm". Changes `outputs` in place, so it is called below autograd. The
// same `seed` gives the same pattern, and with `mirrored` its negative.
void jitter(std::string_view name, const std::vector<at::Tensor>& inputs,
            const std::vector<at::Tensor>& outputs, std::uint64_t seed, bool mirrored);

}  // namespace gradaudit
