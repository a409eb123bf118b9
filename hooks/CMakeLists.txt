if(NOT GRADAUDIT_TORCHES)
  return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
find_package(OpenMP COMPONENTS CXX)

foreach(release IN LISTS GRADAUDIT_TORCHES)
  set(hooks gradaudit_hooks_${release})
  # Objects, because a linker would drop the op registrations from an archive.
  add_library(${hooks} OBJECT ${sources})
  gradaudit_unite(${hooks} ${sources})
  set_target_properties(${hooks} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${hooks} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${hooks} PUBLIC gradaudit_torch_${release})

  # at::parallel_for runs on one thread unless its caller is compiled with OpenMP.
  set(runtime ${TORCH_ROOT_${release}}/lib/libgomp.so.1)
  if(OpenMP_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND EXISTS ${runtime})
    # The runtime that torch ships holds its threads.
    target_compile_options(${hooks} PUBLIC -fopenmp)
    target_link_libraries(${hooks} PUBLIC ${runtime})
  elseif(OpenMP_FOUND)
    target_link_libraries(${hooks} PUBLIC OpenMP::OpenMP_CXX)
  endif()
endforeach()
