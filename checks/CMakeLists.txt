file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gradaudit_checks STATIC ${sources})
gradaudit_unite(gradaudit_checks ${sources})
# Its users link the core, as an archive or as a shared library.
target_link_libraries(gradaudit_checks
  PUBLIC $<COMPILE_ONLY:gradaudit_core> nlohmann_json::nlohmann_json
  PRIVATE xtensor Eigen3::Eigen)
