file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# Objects, because a linker would drop the op registrations from an archive.
add_library(gradaudit_hooks OBJECT ${sources})
set_target_properties(gradaudit_hooks PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(gradaudit_hooks PUBLIC gradaudit_core gradaudit_torch)

# at::parallel_for runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND EXISTS ${TORCH_ROOT}/lib/libgomp.so.1)
  # The runtime that torch ships holds its threads.
  target_compile_options(gradaudit_hooks PUBLIC -fopenmp)
  target_link_libraries(gradaudit_hooks PUBLIC ${TORCH_ROOT}/lib/libgomp.so.1)
elseif(OpenMP_FOUND)
  target_link_libraries(gradaudit_hooks PUBLIC OpenMP::OpenMP_CXX)
endif()
