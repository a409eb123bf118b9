// Decodes the stored bits of each scalar type, on the host and on devices.
#pragma once

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "src/dtype.h"
#include "src/portable.h"

namespace gradaudit {

// A format gives `Bits` (what is stored), `Value` (float wherever that is exact), `decode`, and
// `kMaskLimit`: finite values at or under it are taken for attention masks. `decode` also gets the
// scalar's position, of which only packed types use the lowest bit.
namespace format {

// Below -1e9 as bfloat16 rounds it.
inline constexpr float kUsualMaskLimit = -0x1p29F;
inline constexpr float kHalfMaskLimit = -60000;

template <typename T, typename V>
struct Integer {
  using Bits = T;
  using Value = V;
  static constexpr float kMaskLimit = -INFINITY;
  GRADAUDIT_SHARED static Value decode(Bits bits, int /*position*/) { return bits; }
};

struct Bool : Integer<std::uint8_t, float> {
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) { return bits != 0 ? 1 : 0; }
};

template <typename T>
struct Native : Integer<T, T> {
  static constexpr float kMaskLimit = kUsualMaskLimit;
};

// The finite value of a small float's exponent and mantissa bits.
template <int kMantissa, int kBias>
GRADAUDIT_SHARED float magnitude(std::uint32_t bits) {
  const auto normal = bits_as<float>((bits << (23 - kMantissa)) + ((127U - kBias) << 23));
  const auto unit = bits_as<float>((128U - kBias - kMantissa) << 23);
  return bits < (1U << kMantissa) ? static_cast<float>(static_cast<int>(bits)) * unit : normal;
}

// A type with a sign bit, and infinities and NaNs at the largest exponent.
template <typename T, int kMantissa>
struct Ieee : Integer<T, float> {
  GRADAUDIT_SHARED static float decode(T bits, int /*position*/) {
    constexpr std::uint32_t kSign = 1U << (8 * sizeof(T) - 1);
    constexpr std::uint32_t kInfinity = 31U << kMantissa;
    const std::uint32_t rest = bits & (kSign - 1);
    const float special = rest == kInfinity ? INFINITY : NAN;
    const float value = rest < kInfinity ? magnitude<kMantissa, 15>(rest) : special;
    return (bits & kSign) != 0 ? -value : value;
  }
};

struct Float16 : Ieee<std::uint16_t, 10> {
  static constexpr float kMaskLimit = kHalfMaskLimit;
#ifdef __CUDA_ARCH__
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) {
    return __half2float(__ushort_as_half(bits));
  }
#endif
};

struct BFloat16 : Integer<std::uint16_t, float> {
  static constexpr float kMaskLimit = kUsualMaskLimit;
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) {
    return bits_as<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

// A signed byte without infinities, whose NaNs have `kNan` under `kNanMask`.
template <int kMantissa, int kBias, unsigned kNanMask, unsigned kNan>
struct Finite8 : Integer<std::uint8_t, float> {
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) {
    const float value = magnitude<kMantissa, kBias>(bits & 0x7FU);
    if ((bits & kNanMask) == kNan) return NAN;
    return (bits & 0x80U) != 0 ? -value : value;
  }
};

struct Float8E5M3FNU : Integer<std::uint8_t, float> {
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) {
    return bits == 0xFF ? NAN : magnitude<3, 15>(bits);
  }
};

struct Float8E8M0FNU : Integer<std::uint8_t, float> {
  GRADAUDIT_SHARED static float decode(Bits bits, int /*position*/) {
    if (bits == 0xFF) return NAN;
    return bits == 0 ? 0x1p-127F : bits_as<float>(static_cast<std::uint32_t>(bits) << 23);
  }
};

// Two values a byte, the first in the low half.
struct Float4E2M1Pair : Integer<std::uint8_t, float> {
  GRADAUDIT_SHARED static float decode(Bits bits, int position) {
    const std::uint32_t half = bits >> (4 * (position & 1));
    const float value = magnitude<1, 1>(half & 7U);
    return (half & 8U) != 0 ? -value : value;
  }
};

}  // namespace format

// Calls `visit` with an instance of the format of `dtype`'s scalars.
template <typename Visit>
decltype(auto) with_format(DType dtype, const Visit& visit) {
  using namespace format;  // NOLINT(google-build-using-namespace)
  switch (info(dtype).scalar) {
      // clang-format off
    case DType::Bool: return visit(Bool{});
    case DType::Int8: return visit(Integer<std::int8_t, float>{});
    case DType::UInt8: return visit(Integer<std::uint8_t, float>{});
    case DType::Int16: return visit(Integer<std::int16_t, float>{});
    case DType::UInt16: return visit(Integer<std::uint16_t, float>{});
    case DType::Int32: return visit(Integer<std::int32_t, std::int64_t>{});
    case DType::UInt32: return visit(Integer<std::uint32_t, std::int64_t>{});
    case DType::Int64: return visit(Integer<std::int64_t, std::int64_t>{});
    case DType::UInt64: return visit(Integer<std::uint64_t, std::uint64_t>{});
    case DType::Float4E2M1Pair: return visit(Float4E2M1Pair{});
    case DType::Float8E4M3FN: return visit(Finite8<3, 7, 0x7F, 0x7F>{});
    case DType::Float8E4M3FNUZ: return visit(Finite8<3, 8, 0xFF, 0x80>{});
    case DType::Float8E5M2: return visit(Ieee<std::uint8_t, 2>{});
    case DType::Float8E5M2FNUZ: return visit(Finite8<2, 16, 0xFF, 0x80>{});
    case DType::Float8E5M3FNU: return visit(Float8E5M3FNU{});
    case DType::Float8E8M0FNU: return visit(Float8E8M0FNU{});
    case DType::Float16: return visit(Float16{});
    case DType::BFloat16: return visit(BFloat16{});
    case DType::Float32: return visit(Native<float>{});
    case DType::Float64: return visit(Native<double>{});
    default: throw std::logic_error("a complex type is not a scalar type");
      // clang-format on
  }
}

}  // namespace gradaudit
