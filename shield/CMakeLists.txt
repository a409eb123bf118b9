# A program of its own, since it must be the parent of the process that it shields.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(shield ${sources})
target_include_directories(shield PRIVATE ${PROJECT_SOURCE_DIR})
install(TARGETS shield DESTINATION gradaudit COMPONENT python)
