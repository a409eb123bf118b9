#include "src/dtype.h"

#include <array>

namespace gradaudit {
namespace {

// In the order of the enum.
constexpr auto kTypes = std::to_array<DTypeInfo>({
    {"bool", 1, 0, DType::Bool, 1},
    {"int8", 1, 0, DType::Int8, 1},
    {"uint8", 1, 0, DType::UInt8, 1},
    {"int16", 2, 0, DType::Int16, 1},
    {"uint16", 2, 0, DType::UInt16, 1},
    {"int32", 4, 0, DType::Int32, 1},
    {"uint32", 4, 0, DType::UInt32, 1},
    {"int64", 8, 0, DType::Int64, 1},
    {"uint64", 8, 0, DType::UInt64, 1},
    {"float4_e2m1fn_x2", 1, 0x1p-1, DType::Float4E2M1Pair, 2},
    {"float8_e4m3fn", 1, 0x1p-3, DType::Float8E4M3FN, 1},
    {"float8_e4m3fnuz", 1, 0x1p-3, DType::Float8E4M3FNUZ, 1},
    {"float8_e5m2", 1, 0x1p-2, DType::Float8E5M2, 1},
    {"float8_e5m2fnuz", 1, 0x1p-2, DType::Float8E5M2FNUZ, 1},
    {"float8_e5m3fnu", 1, 0x1p-3, DType::Float8E5M3FNU, 1},
    {"float8_e8m0fnu", 1, 1, DType::Float8E8M0FNU, 1},
    {"float16", 2, 0x1p-10, DType::Float16, 1},
    {"bfloat16", 2, 0x1p-7, DType::BFloat16, 1},
    {"float32", 4, 0x1p-23, DType::Float32, 1},
    {"float64", 8, 0x1p-52, DType::Float64, 1},
    {"complex32", 4, 0x1p-10, DType::Float16, 2},
    {"bcomplex32", 4, 0x1p-7, DType::BFloat16, 2},
    {"complex64", 8, 0x1p-23, DType::Float32, 2},
    {"complex128", 16, 0x1p-52, DType::Float64, 2},
});
static_assert(kTypes.size() == static_cast<std::size_t>(DType::Complex128) + 1);

}  // namespace

const DTypeInfo& info(DType dtype) {
  return kTypes.at(static_cast<std::size_t>(dtype));
}

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes.at(i).name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace gradaudit
