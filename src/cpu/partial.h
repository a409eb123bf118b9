// One thread's sums of part of a tensor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "src/cpu/fingerprint.h"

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

using AddPieces = std::function<void(std::int64_t begin, std::int64_t end, Partial& partial)>;

// Has `add` take in all pieces of a tensor, on as many threads as there are.
Fingerprint sum_of_pieces(std::int64_t pieces, const ParallelFor& parallel_for,
                          const AddPieces& add);

}  // namespace gradaudit::cpu
