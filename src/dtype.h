// Element types, independent of libtorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gradaudit {

enum class DType : std::uint8_t {
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float4E2M1Pair,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E5M3FNU,
  Float8E8M0FNU,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  BComplex32,
  Complex64,
  Complex128,
};

struct DTypeInfo {
  std::string_view name;  // As in Python: torch.<name>.
  std::size_t size;       // Bytes per element.
  double eps;             // Spacing of values just above 1; 0 for integers.
  DType scalar;           // The type of each number in an element.
  int scalars;            // Numbers per element: 2 for complex and packed types.
};

const DTypeInfo& info(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

inline bool is_floating(DType dtype) {
  return info(dtype).eps > 0;
}

}  // namespace gradaudit
