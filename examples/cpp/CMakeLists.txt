cmake_minimum_required(VERSION 3.25)
project(audit_example LANGUAGES CXX)

find_package(gradaudit REQUIRED)
add_executable(audit_example audit_example.cpp)
target_link_libraries(audit_example PRIVATE gradaudit::gradaudit)

# Each test runs the program on a config, and looks for a line of its report.
enable_testing()
function(expect name line config)
  add_test(NAME ${name} COMMAND audit_example ${CMAKE_CURRENT_SOURCE_DIR}/${config} ${ARGN})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION ${line})
endfunction()

expect(sums_pass "^PASS.*within tolerance in 4 steps.*sensitivity [1-9].[0-9]e-0[56]" accumulation.yaml)
expect(sums_fail "^FAIL.*grad_scaled.* 2.00 times" accumulation.yaml --undivided)
expect(sums_with_dropout "^INCONCLUSIVE.*dropout draws other masks" accumulation.yaml --dropout)
expect(bad_config "absent.yaml: cannot read it" absent.yaml)
expect(graph_pass "^PASS.*equal bit for bit in 6 steps.*4 replays" graph.yaml)
expect(graph_fail "^FAIL.*step 4, fc1.weight .state." graph.yaml --scheduled)
if(NOT "$ENV{GRADAUDIT_REQUIRE_CUDA}" STREQUAL 1)
  set_tests_properties(graph_pass graph_fail PROPERTIES SKIP_REGULAR_EXPRESSION "0 CUDA devices")
endif()
