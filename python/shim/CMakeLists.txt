# The package holds what a shim is made of, to build one beside any other torch.
set(top ${PROJECT_SOURCE_DIR})
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE materials CONFIGURE_DEPENDS RELATIVE ${top}
  *.cpp *.h ${top}/hooks/*.cpp ${top}/hooks/*.h ${top}/src/*.h)

set(build_id "")
foreach(file IN LISTS materials)
  file(SHA256 ${top}/${file} hash)
  string(SHA256 build_id "${build_id}${hash}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${top}/${file})
endforeach()
string(SUBSTRING ${build_id} 0 12 build_id)
configure_file(../gradaudit/_build.py.in _build.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION gradaudit COMPONENT python)

set(shims gradaudit/_shims/${build_id})
foreach(file IN LISTS materials)
  cmake_path(GET file PARENT_PATH folder)
  install(FILES ${top}/${file} DESTINATION ${shims}/source/${folder} COMPONENT python)
endforeach()

# Each uses its torch's own pybind11. The package loads all that it links before it.
foreach(release IN LISTS GRADAUDIT_TORCHES)
  set(shim _shim_${release})
  Python_add_library(${shim} MODULE WITH_SOABI ${sources})
  gradaudit_unite(${shim} ${sources})
  set_target_properties(${shim} PROPERTIES
    OUTPUT_NAME _shim LIBRARY_OUTPUT_DIRECTORY ${release} CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH $ORIGIN/../../..)
  target_link_libraries(${shim} PRIVATE
    gradaudit_hooks_${release} gradaudit_shared ${TORCH_ROOT_${release}}/lib/libtorch_python.so)
  install(TARGETS ${shim} DESTINATION ${shims}/${release} COMPONENT python)
endforeach()
