# Finds torch: at TORCH_ROOT, as a variable or in the environment, or else where Python has it.
# Torch's own CMake package is not used: it insists on a full CUDA toolkit.
if(DEFINED ENV{TORCH_ROOT} AND NOT TORCH_ROOT)
  set(TORCH_ROOT $ENV{TORCH_ROOT})
endif()
if(GRADAUDIT_PYTHON AND NOT TORCH_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE TORCH_ROOT ERROR_QUIET)
endif()
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "gradaudit is built against torch, and found none. Install torch 2.11 or "
    "later, or set TORCH_ROOT to the folder of a libtorch.")
endif()

if(EXISTS ${TORCH_ROOT}/version.py)
  set(version_file ${TORCH_ROOT}/version.py)
  file(STRINGS ${version_file} TORCH_VERSION REGEX "^__version__ = ")
  string(REGEX REPLACE ".*['\"](.+)['\"].*" "\\1" TORCH_VERSION "${TORCH_VERSION}")
else()
  set(version_file ${TORCH_ROOT}/include/torch/csrc/api/include/torch/version.h)
  if(EXISTS ${TORCH_ROOT}/include/torch/headeronly/version.h)
    set(version_file ${TORCH_ROOT}/include/torch/headeronly/version.h)
  endif()
  file(STRINGS ${version_file} TORCH_VERSION REGEX "define TORCH_VERSION_M[A-Z]+ ")
  list(TRANSFORM TORCH_VERSION REPLACE "[^0-9]" "")
  list(JOIN TORCH_VERSION . TORCH_VERSION)
endif()
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "gradaudit needs torch 2.11 or later; found ${TORCH_VERSION}")
endif()
message(STATUS "Found torch ${TORCH_VERSION}: ${TORCH_ROOT}")
set(TORCH_HAS_CUDA OFF)
if(EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  set(TORCH_HAS_CUDA ON)
endif()

add_library(gradaudit_torch INTERFACE IMPORTED)
target_include_directories(gradaudit_torch SYSTEM INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
# Without it, every file parses the declarations of all operators.
target_compile_definitions(gradaudit_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(gradaudit_torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
