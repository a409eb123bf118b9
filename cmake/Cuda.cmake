# Sets GRADAUDIT_WITH_CUDA. If it is on, enables the language and defines gradaudit_cudart.
set(GRADAUDIT_WITH_CUDA OFF)
if(NOT GRADAUDIT_CUDA)
  return()
endif()

set(advice "Install the CUDA Toolkit 12.4 or later, or set GRADAUDIT_CUDA=OFF in the environment to "
  "build for the CPU alone.")
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT nvcc)
    message(FATAL_ERROR "gradaudit needs nvcc to audit CUDA tensors, and found none. " ${advice})
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(compiler ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET compiler 0 compiler)
  execute_process(COMMAND ${compiler} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  list(TRANSFORM capabilities REPLACE "\\." "")
  # A driver cannot compile the PTX of a newer toolkit, so this machine's GPUs get their own code.
  # Any other GPU, and one that nvcc does not know, takes the PTX.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  foreach(capability IN LISTS capabilities ITEMS 90)
    if(known MATCHES "sm_${capability}\n" AND capability GREATER_EQUAL 75)
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${capability}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  message(STATUS "GPU code: ${CMAKE_CUDA_ARCHITECTURES}")
endif()

# NVIDIA's wheels have lib, where nvcc looks for lib64.
if(DEFINED ENV{CUDACXX})
  cmake_path(SET wheel_libraries NORMALIZE "$ENV{CUDACXX}/../../lib")
  if(EXISTS ${wheel_libraries}/libcudart_static.a)
    string(APPEND CMAKE_CUDA_FLAGS " -L\"${wheel_libraries}\"")
  endif()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "This nvcc, ${CMAKE_CUDA_COMPILER_VERSION}, is too old. " ${advice})
endif()

# Static, so that it need not be the version that torch loads. Both share the driver's state.
find_library(cudart cudart_static REQUIRED
  HINTS ${wheel_libraries} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
find_package(Threads REQUIRED)
add_library(gradaudit_cudart INTERFACE IMPORTED)
target_include_directories(gradaudit_cudart SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(gradaudit_cudart INTERFACE ${cudart} Threads::Threads ${CMAKE_DL_LIBS} rt)
set(GRADAUDIT_WITH_CUDA ON)
