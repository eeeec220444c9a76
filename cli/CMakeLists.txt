opkiln_dependency(CLI11 CLIUtils/CLI11 v2.5.0 FIND_PACKAGE_ARGS 2.1)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(opkiln_cli ${sources})
target_link_libraries(opkiln_cli PRIVATE opkiln::opkiln CLI11::CLI11 fmt::fmt)
# The library does the work, so optimising the parser and the printer only slows the build.
target_compile_options(opkiln_cli PRIVATE -O0)

# Finds the library wherever the install, or the wheel, is moved to.
cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_BINDIR BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
           OUTPUT_VARIABLE bin)
cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
           OUTPUT_VARIABLE lib)
file(RELATIVE_PATH bin_to_lib ${bin} ${lib})
set_target_properties(opkiln_cli PROPERTIES OUTPUT_NAME opkiln
                                            INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS opkiln_cli)
