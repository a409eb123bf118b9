// Lets one function be compiled for both the host and CUDA devices.
#pragma once

#include <cstring>

#ifdef __CUDACC__
#define GRADAUDIT_SHARED __host__ __device__ __forceinline__
#else
#define GRADAUDIT_SHARED [[gnu::always_inline]] inline
#endif

namespace gradaudit {

template <typename To, typename From>
GRADAUDIT_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace gradaudit
