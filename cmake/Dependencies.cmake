# Each library comes from the system if it is there, and otherwise from a pinned download.
include(FetchContent)

# Sets <name>_SOURCE_DIR without running the library's own CMake files, which would add their
# tests and install rules to ours.
macro(gradaudit_download name url sha256)
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
endmacro()

function(gradaudit_headers target)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} SYSTEM INTERFACE ${ARGN})
endfunction()

find_package(nlohmann_json 3.11 QUIET)
if(NOT nlohmann_json_FOUND)
  gradaudit_download(json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
  gradaudit_headers(nlohmann_json::nlohmann_json ${json_SOURCE_DIR}/single_include)
endif()

find_package(Eigen3 QUIET NO_MODULE)
if(NOT Eigen3_FOUND)
  gradaudit_download(eigen https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
    8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
  gradaudit_headers(Eigen3::Eigen ${eigen_SOURCE_DIR})
endif()

find_package(xtensor QUIET)
if(NOT xtensor_FOUND)
  gradaudit_download(xtl https://github.com/xtensor-stack/xtl/archive/refs/tags/0.7.7.tar.gz
    44fb99fbf5e56af5c43619fc8c29aa58e5fad18f3ba6e7d9c55c111b62df1fbb)
  gradaudit_download(xtensor https://github.com/xtensor-stack/xtensor/archive/refs/tags/0.25.0.tar.gz
    32d5d9fd23998c57e746c375a544edf544b74f0a18ad6bc3c38cbba968d5e6c7)
  gradaudit_headers(xtensor ${xtensor_SOURCE_DIR}/include ${xtl_SOURCE_DIR}/include)
endif()

# yaml-cpp's CMake package names its target differently in 0.7 and 0.8.
find_path(YAML_CPP_INCLUDE_DIR yaml-cpp/yaml.h)
find_library(YAML_CPP_LIBRARY yaml-cpp)
if(YAML_CPP_INCLUDE_DIR AND YAML_CPP_LIBRARY)
  gradaudit_headers(gradaudit_yaml ${YAML_CPP_INCLUDE_DIR})
  target_link_libraries(gradaudit_yaml INTERFACE ${YAML_CPP_LIBRARY})
else()
  gradaudit_download(yaml https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz
    fbe74bbdcee21d656715688706da3c8becfd946d92cd44705cc6098bb23b3a16)
  file(GLOB yaml_sources ${yaml_SOURCE_DIR}/src/*.cpp)
  add_library(gradaudit_yaml STATIC ${yaml_sources})
  target_include_directories(gradaudit_yaml SYSTEM PUBLIC ${yaml_SOURCE_DIR}/include)
  target_compile_definitions(gradaudit_yaml PUBLIC YAML_CPP_STATIC_DEFINE)
  # 0.8.0 lacks an include that GCC 15 needs.
  target_compile_options(gradaudit_yaml PRIVATE -w "SHELL:-include cstdint")
endif()

if(GRADAUDIT_TESTS)
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(googletest
      URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
      URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()
