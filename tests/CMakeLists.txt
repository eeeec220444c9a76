set(INSTALL_GTEST OFF CACHE BOOL "")
opkiln_dependency(GTest google/googletest v1.15.2 FIND_PACKAGE_ARGS 1.12)
# RapidCheck has no releases; only a full clone can check out a commit.
opkiln_dependency(rapidcheck emil-e/rapidcheck ff6af6fc683159deb51c543b065eba14dfcf329b
                  GIT_SHALLOW OFF FIND_PACKAGE_ARGS)

# Optimising tests costs more time than it saves.
add_compile_options(-O0)
set(cache ${CMAKE_CURRENT_BINARY_DIR}/cache)

add_library(opkiln_test_main OBJECT main.cpp)
target_compile_definitions(opkiln_test_main PRIVATE OPKILN_TEST_CACHE="${cache}")
target_link_libraries(opkiln_test_main PUBLIC GTest::gmock GTest::gtest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp ${PROJECT_SOURCE_DIR}/ops/*/*_test.cpp)
add_executable(opkiln_tests ${sources})
target_link_libraries(opkiln_tests PRIVATE opkiln_objects opkiln_test_main rapidcheck)
add_dependencies(opkiln_tests opkiln_cli)
set_source_files_properties(cli_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS OPKILN_COMMAND="$<TARGET_FILE:opkiln_cli>")
add_test(NAME opkiln_tests COMMAND opkiln_tests)
set_tests_properties(opkiln_tests PROPERTIES ENVIRONMENT OPKILN_CACHE_DIR=${cache})
