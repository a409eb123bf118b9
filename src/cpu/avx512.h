// The usual tile of a fingerprint in AVX-512, where masks can carry the signs.
#pragma once

#include "src/cpu/partial.h"

namespace gradaudit::cpu {

bool has_avx512();

// Adds a whole tile of floats. Returns false, having added nothing, if it holds a mask value, a NaN
// or an infinity.
bool add_tile_with_avx512(const std::byte* floats, std::uint64_t tile, float mask_limit,
                          Partial& partial);

}  // namespace gradaudit::cpu
