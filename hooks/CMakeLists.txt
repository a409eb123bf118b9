file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# Objects, because a linker would drop the op registrations from an archive.
add_library(gradaudit_hooks OBJECT ${sources})
target_link_libraries(gradaudit_hooks PUBLIC gradaudit_core gradaudit_torch)

# at::parallel_for runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  target_link_libraries(gradaudit_hooks PUBLIC OpenMP::OpenMP_CXX)
endif()
