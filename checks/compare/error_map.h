// Where in a tensor two runs differ.
#pragma once

#include <cstdint>
#include <vector>

#include "src/record.h"

namespace gradaudit {

struct ElementError {
  Shape index;
  double reference = 0;
  double candidate = 0;
};

struct AxisError {
  std::int64_t size = 0;
  std::int64_t affected = 0;  // Indices along the axis at which any element differs.
  std::int64_t first = 0;     // The lowest and highest of them.
  std::int64_t last = 0;
  std::int64_t bin = 1;       // Indices per entry of `error`.
  std::vector<double> error;  // L2 norms of the finite differences.
};

// A tensor seen as a matrix whose columns are its last axis, cut into tiles.
struct ErrorTiles {
  std::int64_t rows = 1;  // Per tile.
  std::int64_t columns = 1;
  std::vector<std::vector<double>> error;  // L2 norms; infinite if a NaN or infinity differs.
};

// A complex or packed tensor gets one more axis, for the two halves of each element.
struct ErrorMap {
  std::int64_t elements = 0;
  std::int64_t differing = 0;
  std::vector<ElementError> worst;  // The largest differences first.
  std::vector<AxisError> axes;
  ErrorTiles tiles;
};

// The records have values, and the same shape and dtype.
ErrorMap map_errors(const Record& reference, const Record& candidate);

}  // namespace gradaudit
