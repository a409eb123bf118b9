// One thread's sums of part of a tensor.
#pragma once

#include <array>
#include <cstddef>

#include "src/sums.h"

namespace gradaudit::cpu {

// So that no addition waits for the one before.
inline constexpr int kRowsOfSquares = 4;

// Sketches are twice as long here, so that a rotated tile needs no wrap-around.
struct Partial {
  using Row = std::array<double, kChunk>;

  Totals totals{};
  alignas(64) std::array<Row, kRowsOfSquares> squares{};  // Of the medium range.
  alignas(64) std::array<double, std::size_t{2} * kBuckets> sketch{};
  alignas(64) std::array<double, std::size_t{2} * kBuckets> mask_sketch{};
};

}  // namespace gradaudit::cpu
