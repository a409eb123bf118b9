# TORCH_ROOT, as a variable or in the environment, lists folders of torch, separated by colons.
# For each, GRADAUDIT_TORCHES gets its release, and gradaudit_torch_<release> is its target.
# Torch's own CMake package is not used: it insists on a full CUDA toolkit.
if(NOT TORCH_ROOT)
  set(TORCH_ROOT $ENV{TORCH_ROOT})
endif()
string(REPLACE ":" ";" torch_roots "${TORCH_ROOT}")
if(GRADAUDIT_LIBRARY AND NOT torch_roots)
  message(FATAL_ERROR "The C++ library needs TORCH_ROOT, the folder of a libtorch 2.11 or later.")
endif()

# Without a local part such as +cpu, since a shim fits every build of its release.
function(gradaudit_read_release root result)
  if(EXISTS ${root}/version.py)
    file(STRINGS ${root}/version.py release REGEX "^__version__ = ")
    string(REGEX REPLACE ".* ['\"]([^+'\"]+).*" "\\1" release "${release}")
  else()
    set(header ${root}/include/torch/csrc/api/include/torch/version.h)
    if(EXISTS ${root}/include/torch/headeronly/version.h)
      set(header ${root}/include/torch/headeronly/version.h)
    endif()
    file(STRINGS ${header} release REGEX "define TORCH_VERSION_M[A-Z]+ ")
    list(TRANSFORM release REPLACE "[^0-9]" "")
    list(JOIN release . release)
  endif()
  set(${result} ${release} PARENT_SCOPE)
endfunction()

set(GRADAUDIT_TORCHES)
foreach(root IN LISTS torch_roots)
  if(NOT EXISTS ${root}/lib/libtorch_cpu.so)
    message(FATAL_ERROR "TORCH_ROOT names ${root}, which holds no torch.")
  endif()
  gradaudit_read_release(${root} release)
  if(release VERSION_LESS 2.11)
    message(FATAL_ERROR "gradaudit needs torch 2.11 or later; found ${release}")
  endif()
  message(STATUS "Found torch ${release}: ${root}")
  list(APPEND GRADAUDIT_TORCHES ${release})
  set(TORCH_ROOT_${release} ${root})

  add_library(gradaudit_torch_${release} INTERFACE IMPORTED)
  target_include_directories(gradaudit_torch_${release} SYSTEM INTERFACE
    ${root}/include ${root}/include/torch/csrc/api/include)
  # Without it, every file parses the declarations of all operators.
  target_compile_definitions(gradaudit_torch_${release} INTERFACE AT_PER_OPERATOR_HEADERS)
  target_link_libraries(gradaudit_torch_${release} INTERFACE
    ${root}/lib/libtorch_cpu.so ${root}/lib/libc10.so)
endforeach()

if(GRADAUDIT_LIBRARY)
  list(GET GRADAUDIT_TORCHES 0 TORCH_VERSION)
  set(TORCH_ROOT ${TORCH_ROOT_${TORCH_VERSION}})
  if(GRADAUDIT_CUDA STREQUAL AUTO AND NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
    set(GRADAUDIT_CUDA OFF)
  endif()
endif()
