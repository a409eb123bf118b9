execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
list(FILTER sources EXCLUDE REGEX "/shield\\.cpp$")
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE gradaudit_hooks gradaudit_checks
  ${TORCH_ROOT}/lib/libtorch_python.so)
# The package imports torch first, which loads its libraries; no path to them is needed.
set_target_properties(_core PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
# Keeps our static CUDA runtime from binding to torch's.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

pybind11_add_module(_shield NO_EXTRAS bindings/shield.cpp)
target_link_libraries(_shield PRIVATE gradaudit_shield)

configure_file(gradaudit/_build.py.in _build.py @ONLY)
install(TARGETS _core _shield DESTINATION gradaudit COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION gradaudit COMPONENT python)

# A system's yaml-cpp goes into the wheel, since its static library is seldom fit for a module.
if(YAML_CPP_LIBRARY MATCHES "\\.so$")
  file(REAL_PATH ${YAML_CPP_LIBRARY} yaml_file)
  execute_process(COMMAND ${CMAKE_READELF} -d ${yaml_file} OUTPUT_VARIABLE yaml_header)
  string(REGEX MATCH "libyaml-cpp\\.so[.0-9]*" yaml_name "${yaml_header}")
  install(FILES ${yaml_file} RENAME ${yaml_name} DESTINATION gradaudit COMPONENT python)
endif()
