// Loads of the scalars that a thread handles at a time.
#pragma once

#include "src/scalar.h"
#include "src/sums.h"
#include "src/view.h"

namespace gradaudit::cuda {

template <typename Bits, int kCount = kChunk>
struct Chunk {
  Bits bits[kCount];
};

template <typename Bits>
GRADAUDIT_SHARED bool is_aligned(const Bits* address) {
  return reinterpret_cast<std::uintptr_t>(address) % (sizeof(Bits) == 1 ? 8 : 16) == 0;
}

template <typename Bits>
struct Vectors {
  using Vector = std::conditional_t<sizeof(Bits) == 1, uint2, uint4>;
  static constexpr int kCount = sizeof(Chunk<Bits>) / sizeof(Vector);

  Vector parts[kCount];

  __device__ __forceinline__ void load(const Bits* aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) parts[i] = __ldg(reinterpret_cast<const Vector*>(aligned) + i);
  }

  [[nodiscard]] __device__ __forceinline__ Chunk<Bits> chunk() const {
    return bits_as<Chunk<Bits>>(*this);
  }
};

// Turns each -0 into +0, for float32, bfloat16 or float16.
template <typename Format, typename Bits = typename Format::Bits>
__device__ __forceinline__ Vectors<Bits> with_unsigned_zeros(const Vectors<Bits>& loaded) {
  auto words = bits_as<Chunk<std::uint32_t, sizeof loaded / sizeof(std::uint32_t)>>(loaded);
#pragma unroll
  for (std::uint32_t& bits : words.bits) {
    if constexpr (std::is_same_v<Bits, float>) {
      bits = word(__uint_as_float(bits));
    } else if constexpr (std::is_same_v<Format, format::Float16>) {
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(0));
    } else {
#if __CUDA_ARCH__ >= 900
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(bits) : "r"(0));
#else
      bits &= __vcmpne2(bits, 0x80008000U);
#endif
    }
  }
  return bits_as<Vectors<Bits>>(words);
}

__device__ __forceinline__ int scalars_in_chunk(std::uint64_t index, std::uint64_t scalars) {
  return index < scalars / kChunk ? kChunk : static_cast<int>(scalars % kChunk);
}

// A chunk of any layout, padded with zeros.
template <typename Bits>
__device__ __forceinline__ Chunk<Bits> gather(const Layout& layout, std::uint64_t index) {
  Chunk<Bits> chunk{};
  const Bits* address = nullptr;
  std::uint64_t run = 0;
  // A loop keeps the code short, and shifting keeps the chunk in registers.
#pragma unroll 1
  for (std::uint64_t i = index * kChunk; i < (index + 1) * kChunk; ++i) {
#pragma unroll
    for (int j = 1; j < kChunk; ++j) chunk.bits[j - 1] = chunk.bits[j];
    chunk.bits[kChunk - 1] = {};
    if (i >= layout.count) continue;
    if (run == 0) address = static_cast<const Bits*>(layout.data) + layout.offset(i, run);
    chunk.bits[kChunk - 1] = __ldg(address);
    address += layout.strides[0];
    --run;
  }
  return chunk;
}

}  // namespace gradaudit::cuda
