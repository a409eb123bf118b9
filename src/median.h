// The median.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gradaudit {

// Which of the middle two an even number of values has.
enum class Middle : std::uint8_t { Lower, Upper };

// Of at least one value.
inline double median(std::vector<double> values, Middle which = Middle::Upper) {
  const auto middle = values.begin() + (std::ssize(values) - (which == Middle::Lower ? 1 : 0)) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace gradaudit
