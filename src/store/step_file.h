// One file of a stored run. docs/scripts.md describes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "src/trace.h"

namespace gradaudit::store {

inline constexpr std::size_t kMostRecords = 500'000;  // In one step.
inline constexpr std::uintmax_t kLargestFile = std::uintmax_t{1} << 30U;

// Holds the step, and all that `run` knows beside its records and tape. Each file stands alone, so
// that a run may end after any.
std::string encode_step(const Step& step, const Trace& run);

// Returns the step, and puts the rest into `run`. Throws a TraceError.
Step decode_step(std::string_view bytes, Trace& run);

}  // namespace gradaudit::store
