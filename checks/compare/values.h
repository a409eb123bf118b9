// Walks the kept values of two records of one shape side by side.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "src/record.h"

namespace gradaudit {

inline bool have_values(const Record& reference, const Record& candidate) {
  return (reference.values || reference.shelved) && (candidate.values || candidate.shelved);
}

// Equal as the hash sees it: all NaNs are alike, and so are both zeros.
inline bool same_value(double one, double other) {
  return one == other || (std::isnan(one) && std::isnan(other));
}

// Calls `visit(index, reference, candidate)` for each scalar. A complex element is two scalars.
template <typename Visit>
void for_each_scalar(const Record& reference, const Record& candidate, const Visit& visit) {
  constexpr std::size_t kBlock = 1024;
  std::array<double, kBlock> left{};
  std::array<double, kBlock> right{};
  const Values expected(reference);
  const Values got(candidate);
  const auto total =
      static_cast<std::size_t>(element_count(reference.shape) * info(reference.dtype).scalars);
  for (std::size_t first = 0; first < total; first += kBlock) {
    const std::size_t count = std::min(kBlock, total - first);
    expected.decode(first, std::span(left).first(count));
    got.decode(first, std::span(right).first(count));
    for (std::size_t i = 0; i < count; ++i) visit(first + i, left[i], right[i]);
  }
}

}  // namespace gradaudit
