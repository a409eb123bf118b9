file(GLOB sources CONFIGURE_DEPENDS *.cpp config/*.cpp cpu/*.cpp recorders/*.cpp store/*.cpp)
add_library(gradaudit_core STATIC ${sources})
list(FILTER sources EXCLUDE REGEX "/(cpu/[^/]*|fingerprint)\\.cpp$")
gradaudit_unite(gradaudit_core ${sources})
target_include_directories(gradaudit_core PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(gradaudit_core PRIVATE gradaudit_yaml nlohmann_json::nlohmann_json)
# For `#pragma omp simd`, which needs no OpenMP runtime.
set_source_files_properties(fingerprint.cpp cpu/fingerprint.cpp
  PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

if(GRADAUDIT_WITH_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cpp)
  list(FILTER cuda_sources EXCLUDE REGEX "absent\\.cpp$")
  target_sources(gradaudit_core PRIVATE ${cuda_sources})
  target_link_libraries(gradaudit_core PUBLIC gradaudit_cudart)
else()
  target_sources(gradaudit_core PRIVATE cuda/absent.cpp)
endif()

# For the two extensions, so that the recorders and the CUDA runtime exist once.
if(GRADAUDIT_PYTHON)
  add_library(gradaudit_shared SHARED $<TARGET_OBJECTS:gradaudit_core>)
  set_target_properties(gradaudit_shared PROPERTIES
    OUTPUT_NAME gradaudit_core LINKER_LANGUAGE CXX INSTALL_RPATH $ORIGIN)
  target_link_libraries(gradaudit_shared PRIVATE gradaudit_yaml $<TARGET_NAME_IF_EXISTS:gradaudit_cudart>)
  # Keeps our static CUDA runtime from binding to torch's.
  target_link_options(gradaudit_shared PRIVATE LINKER:--exclude-libs,ALL,-Bsymbolic-functions)
  install(TARGETS gradaudit_shared DESTINATION gradaudit COMPONENT python)
endif()
