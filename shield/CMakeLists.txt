file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(gradaudit_shield STATIC ${sources})
target_include_directories(gradaudit_shield PUBLIC ${PROJECT_SOURCE_DIR})
