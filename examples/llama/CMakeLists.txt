opkiln_dependency(CLI11 CLIUtils/CLI11 v2.5.0 FIND_PACKAGE_ARGS 2.1)

add_executable(llama benchmark.cpp folder.cpp generate.cpp main.cpp model.cpp network.cpp)
target_link_libraries(llama PRIVATE opkiln::typed CLI11::CLI11 fmt::fmt
                                    nlohmann_json::nlohmann_json Threads::Threads)
# Optimising the parsers only slows the build.
set_source_files_properties(folder.cpp main.cpp PROPERTIES COMPILE_OPTIONS -O0)
