execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
list(FILTER sources EXCLUDE REGEX "/shield\\.cpp$")
pybind11_add_module(_core NO_EXTRAS ${sources})
gradaudit_unite(_core ${sources})
target_link_libraries(_core PRIVATE gradaudit_checks gradaudit_shared)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

pybind11_add_module(_shield NO_EXTRAS bindings/shield.cpp)
target_link_libraries(_shield PRIVATE gradaudit_shield)
install(TARGETS _core _shield DESTINATION gradaudit COMPONENT python)

add_subdirectory(shim)

# A system's yaml-cpp goes into the wheel, since its static library is seldom fit for a module.
if(YAML_CPP_LIBRARY MATCHES "\\.so$")
  file(REAL_PATH ${YAML_CPP_LIBRARY} yaml_file)
  execute_process(COMMAND ${CMAKE_READELF} -d ${yaml_file} OUTPUT_VARIABLE yaml_header)
  string(REGEX MATCH "libyaml-cpp\\.so[.0-9]*" yaml_name "${yaml_header}")
  install(FILES ${yaml_file} RENAME ${yaml_name} DESTINATION gradaudit COMPONENT python)
endif()
