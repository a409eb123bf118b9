# Finds the torch that Python imports, or else a libtorch. Torch's own CMake package is not used: it
# insists on a full CUDA toolkit.
if(GRADAUDIT_PYTHON)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c [[
import os, torch
print(os.path.dirname(torch.__file__), torch.__version__, torch.version.cuda or "none",
      int(torch.compiled_with_cxx11_abi()), sep=";", end="")]]
    OUTPUT_VARIABLE torch_facts
    ERROR_VARIABLE torch_errors
    RESULT_VARIABLE torch_status)
  if(NOT torch_status EQUAL 0)
    message(FATAL_ERROR "gradaudit builds against the installed torch, and ${Python_EXECUTABLE} "
      "cannot import one. Install torch, then build with `pip install --no-build-isolation .`\n"
      "${torch_errors}")
  endif()
  list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CUDA_VERSION TORCH_CXX11_ABI)
else()
  find_path(TORCH_ROOT lib/libtorch_cpu.so PATHS ${CMAKE_PREFIX_PATH} DOC "The folder of libtorch")
  if(NOT EXISTS ${TORCH_ROOT}/include/torch/headeronly/version.h)
    message(FATAL_ERROR "Set TORCH_ROOT to the folder of a libtorch 2.11 or later.")
  endif()
  file(STRINGS ${TORCH_ROOT}/include/torch/headeronly/version.h TORCH_VERSION
    REGEX "define TORCH_VERSION_M[A-Z]+ ")
  list(TRANSFORM TORCH_VERSION REPLACE "[^0-9]" "")
  list(JOIN TORCH_VERSION . TORCH_VERSION)
  set(TORCH_CXX11_ABI 1)
  if(NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
    set(TORCH_CUDA_VERSION none)
  endif()
endif()
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "gradaudit needs torch 2.11 or later; found ${TORCH_VERSION}")
endif()
message(STATUS "Found torch ${TORCH_VERSION}: ${TORCH_ROOT}")

add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
add_library(gradaudit_torch INTERFACE IMPORTED)
target_include_directories(gradaudit_torch SYSTEM INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
# Without it, every file parses the declarations of all operators.
target_compile_definitions(gradaudit_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(gradaudit_torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
