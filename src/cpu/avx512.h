// The usual tiles of a fingerprint in AVX-512, where masks can carry the signs.
#pragma once

#include <span>

#include "src/cpu/partial.h"

namespace gradaudit::cpu {

bool has_avx512();

// These add whole tiles, from `tile` on. They stop before one that holds a mask value, a NaN or an
// infinity, and return how many they have added.
std::size_t add_floats_with_avx512(std::span<const std::byte> floats, std::uint64_t tile,
                                   float mask_limit, Partial& partial);

// It sums in floats, and so also stops after some tiles, and where squares would vanish.
std::size_t add_bfloats_with_avx512(std::span<const std::byte> bfloats, std::uint64_t tile,
                                    float mask_limit, Partial& partial);

}  // namespace gradaudit::cpu
