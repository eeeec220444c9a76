cmake_minimum_required(VERSION 3.24)
project(opkiln VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Fast LLM operators with their own kernel runtime")

option(OPKILN_CUDA "Build the CUDA back end if the driver and NVRTC headers are found" ON)
option(OPKILN_PYTHON "Build the Python extension" OFF)
option(OPKILN_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(OPKILN_WERROR "Treat warnings as errors" OFF)
set(OPKILN_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/sanitize.cmake)
include(cmake/dependencies.cmake)
include(cmake/precompile.cmake)

# Declarations use designated initialisers that leave most fields at their defaults.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${OPKILN_WERROR}>:-Werror>)

include(cmake/library.cmake)
add_subdirectory(tools)
add_subdirectory(cli)
if(OPKILN_PYTHON)
  add_subdirectory(python)
endif()
if(OPKILN_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
include(cmake/package.cmake)
