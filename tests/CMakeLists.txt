set(INSTALL_GTEST OFF CACHE BOOL "")
opkiln_dependency(GTest google/googletest v1.15.2 FIND_PACKAGE_ARGS 1.12)
# RapidCheck has no releases; only a full clone can check out a commit.
opkiln_dependency(rapidcheck emil-e/rapidcheck ff6af6fc683159deb51c543b065eba14dfcf329b
                  GIT_SHALLOW OFF FIND_PACKAGE_ARGS)

# Optimising tests costs more time than it saves.
add_compile_options(-O0)
set(cache ${CMAKE_CURRENT_BINARY_DIR}/cache)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(opkiln_test_support OBJECT main.cpp ${support})
target_compile_definitions(opkiln_test_support PRIVATE OPKILN_TEST_CACHE="${cache}"
                           OPKILN_TEST_SCRATCH="${CMAKE_CURRENT_BINARY_DIR}/scratch")
target_link_libraries(opkiln_test_support PUBLIC opkiln_objects GTest::gmock GTest::gtest)

# A binary, and a CTest test of the same name, from the files that match the globs.
function(opkiln_test_binary name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE opkiln_objects opkiln_test_support)
  list(LENGTH sources count)
  # Precompiling costs as much as it saves on four files.
  if(count GREATER 4)
    opkiln_precompile(${name} <gtest/gtest.h>)
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OPKILN_CACHE_DIR=${cache})
endfunction()

opkiln_test_binary(opkiln_tests *_test.cpp ${PROJECT_SOURCE_DIR}/ops/*/*_test.cpp
                   ${PROJECT_SOURCE_DIR}/ops/*/*/*_test.cpp)
target_link_libraries(opkiln_tests PRIVATE rapidcheck)
add_dependencies(opkiln_tests opkiln_cli)
set_source_files_properties(cli_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS OPKILN_COMMAND="$<TARGET_FILE:opkiln_cli>")

# Apart, because they fill the registry with ops that a test of every op should not meet.
opkiln_test_binary(opkiln_runtime_tests runtime/*_test.cpp)

# Threads, fork and memory, on the CPU and on a real GPU if there is one.
opkiln_test_binary(opkiln_stress_tests stress/*_test.cpp)

add_executable(opkiln_documented compatibility/documented.cpp)
target_link_libraries(opkiln_documented PRIVATE opkiln::typed)
add_test(NAME opkiln_documented COMMAND opkiln_documented)
set_tests_properties(opkiln_documented PROPERTIES ENVIRONMENT OPKILN_CACHE_DIR=${cache})

include(adding_an_op.cmake)

# The CUDA host logic, against a stand-in driver, with or without a real GPU.
if(OPKILN_CUDA)
  set(standin_folder ${CMAKE_CURRENT_BINARY_DIR}/standin)
  file(GLOB standin CONFIGURE_DEPENDS standin/*.cpp)
  add_library(opkiln_standin SHARED ${standin})
  target_include_directories(opkiln_standin SYSTEM PRIVATE ${OPKILN_CUDA_INCLUDE})
  set_target_properties(opkiln_standin PROPERTIES
                        OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY $<1:${standin_folder}>)

  opkiln_test_binary(opkiln_cuda_tests cuda/*_test.cpp)
  add_dependencies(opkiln_cuda_tests opkiln_standin)
  # The run path serves a run by hand. LD_LIBRARY_PATH outranks it, and may name a real driver.
  set_target_properties(opkiln_cuda_tests PROPERTIES BUILD_RPATH ${standin_folder})
  target_link_options(opkiln_cuda_tests PRIVATE LINKER:--enable-new-dtags)

  add_dependencies(opkiln_stress_tests opkiln_standin)
  add_test(NAME opkiln_stress_tests.standin COMMAND opkiln_stress_tests --gtest_filter=*Gpu*:*Cuda*)
  set_tests_properties(opkiln_stress_tests.standin PROPERTIES ENVIRONMENT OPKILN_CACHE_DIR=${cache})
  set_tests_properties(opkiln_cuda_tests opkiln_stress_tests.standin PROPERTIES
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${standin_folder})

  add_subdirectory(fuzz)
endif()
