// Turns CUDA's errors into exceptions. Kernels' files include this and not runtime.h, whose
// includes nvcc 12 cannot compile.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace gradaudit::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it.
  throw std::runtime_error(std::string("could not ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace gradaudit::cuda
