file(GLOB sources CONFIGURE_DEPENDS src/*_test.cpp checks/*_test.cpp)
if(NOT GRADAUDIT_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "cuda_[a-z_]*test\\.cpp$")
endif()
add_executable(gradaudit_tests ${sources})
target_link_libraries(gradaudit_tests PRIVATE gradaudit_checks GTest::gmock GTest::gtest_main)
# The code under test is optimised; optimising the tests would only slow the build.
target_compile_options(gradaudit_tests PRIVATE -O0)
add_test(NAME gradaudit_tests COMMAND gradaudit_tests)
