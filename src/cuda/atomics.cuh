// Atomics on global memory that ask for no answer. nvcc makes atomicAdd fetch one, used or not, in
// any kernel that has a fence.
#pragma once

#include "src/cuda/ring.h"

namespace gradaudit::cuda {

__device__ __forceinline__ void add_global(double& sum, double value) {
  asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"(&sum), "d"(value) : "memory");
}

__device__ __forceinline__ void add_global(Counter& sum, Counter value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&sum), "l"(value) : "memory");
}

// Doubles that are not negative are ordered like their bits.
__device__ __forceinline__ void raise_global(double& most, double value) {
  asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(&most), "l"(bits_as<Counter>(value))
               : "memory");
}

// Whoever sees this addition also sees the writes that came before it.
__device__ __forceinline__ void add_after_writes(std::uint32_t& sum, std::uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&sum), "r"(value) : "memory");
}

}  // namespace gradaudit::cuda
