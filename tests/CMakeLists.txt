file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*_test.cpp checks/*_test.cpp)
if(NOT GRADAUDIT_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "cuda_[a-z_]*test\\.cpp$")
endif()
add_executable(gradaudit_tests ${sources})
gradaudit_unite(gradaudit_tests ${sources})
target_link_libraries(gradaudit_tests PRIVATE
  gradaudit_checks gradaudit_core GTest::gmock GTest::gtest_main)
# The code under test is optimised; optimising the tests would only slow the build.
target_compile_options(gradaudit_tests PRIVATE -O0)
add_test(NAME gradaudit_tests COMMAND gradaudit_tests)

# Without libFuzzer they are only compiled, so that they are linted and do not rot.
foreach(reader config trace)
  if(GRADAUDIT_SANITIZE MATCHES fuzzer)
    add_executable(${reader}_fuzzer fuzz/${reader}_fuzzer.cpp)
    target_link_options(${reader}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${reader}_fuzzer OBJECT fuzz/${reader}_fuzzer.cpp)
    target_compile_options(${reader}_fuzzer PRIVATE -O0)
  endif()
  target_link_libraries(${reader}_fuzzer PRIVATE gradaudit_checks gradaudit_core)
endforeach()

# The tests that have threads, for ThreadSanitizer.
add_executable(log_tests EXCLUDE_FROM_ALL src/log_test.cpp)
set_target_properties(log_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(log_tests PRIVATE gradaudit_core GTest::gmock GTest::gtest_main)
