file(GLOB sources CONFIGURE_DEPENDS *.cpp config/*.cpp cpu/*.cpp recorders/*.cpp store/*.cpp)
add_library(gradaudit_core STATIC ${sources})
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
