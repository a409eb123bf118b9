include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(sources audit.cpp draws.cpp execution.cpp noise.cpp)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
add_library(gradaudit SHARED ${sources})
gradaudit_unite(gradaudit ${sources})
target_include_directories(gradaudit PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gradaudit PRIVATE gradaudit_hooks_${TORCH_VERSION} gradaudit_checks gradaudit_core)
if(GRADAUDIT_WITH_CUDA AND EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  target_sources(gradaudit PRIVATE cuda_graph.cpp)
  target_link_libraries(gradaudit PRIVATE
    ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so)
else()
  target_sources(gradaudit PRIVATE cuda_absent.cpp)
endif()
# Only what the public header declares is exported.
set_target_properties(gradaudit PROPERTIES
  CXX_VISIBILITY_PRESET hidden INSTALL_RPATH ${TORCH_ROOT}/lib)
target_link_options(gradaudit PRIVATE LINKER:--exclude-libs,ALL)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/gradaudit)
configure_package_config_file(gradauditConfig.cmake.in gradauditConfig.cmake
  INSTALL_DESTINATION ${package})
write_basic_package_version_file(gradauditConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS gradaudit EXPORT targets COMPONENT library)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)
install(EXPORT targets NAMESPACE gradaudit:: FILE gradauditTargets.cmake DESTINATION ${package}
  COMPONENT library)
install(FILES
  ${CMAKE_CURRENT_BINARY_DIR}/gradauditConfig.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/gradauditConfigVersion.cmake
  DESTINATION ${package} COMPONENT library)
