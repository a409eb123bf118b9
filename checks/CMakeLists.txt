file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gradaudit_checks STATIC ${sources})
target_link_libraries(gradaudit_checks
  PUBLIC gradaudit_core nlohmann_json::nlohmann_json
  PRIVATE xtensor Eigen3::Eigen)
