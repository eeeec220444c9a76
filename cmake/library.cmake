# libopkiln. Sources are found by folder, so that a new op touches only its own.
set(generated ${PROJECT_BINARY_DIR}/generated)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp ops/*/*.cpp ops/*/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
# Only these files need NVIDIA's headers; one stand-in replaces them in a CPU-only build.
if(OPKILN_CUDA)
  file(GLOB binding CONFIGURE_DEPENDS src/cuda/nvidia/*.cpp)
else()
  set(binding src/cuda/absent/absent.cpp)
endif()

# The C++ that follows from the .op files. The program that writes it shares the library's parser.
set(parser_sources core/call core/call_key core/dtype core/fail core/fork core/members core/op
                   core/shape_pattern core/tensor core/text declare/declaration declare/signature
                   expression/lexer formula/fields)
list(TRANSFORM parser_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
list(TRANSFORM parser_sources APPEND .cpp)
list(REMOVE_ITEM sources ${parser_sources})
add_library(opkiln_parser OBJECT ${parser_sources})
target_include_directories(opkiln_parser PUBLIC include src ${PROJECT_SOURCE_DIR})
target_compile_options(opkiln_parser PRIVATE -ffp-contract=off -fno-semantic-interposition)
target_link_libraries(opkiln_parser PUBLIC fmt::fmt Threads::Threads)
add_executable(opkiln_declare tools/declare/main.cpp)
target_compile_options(opkiln_declare PRIVATE -O0)
target_link_libraries(opkiln_declare PRIVATE opkiln_parser)
include(cmake/derive.cmake)
opkiln_derive(${PROJECT_SOURCE_DIR} ${generated} derived)

# Tests of internals link these objects; everything else links the shared library.
add_library(opkiln_objects OBJECT ${sources} ${binding} ${derived})
target_sources(opkiln_objects INTERFACE $<TARGET_OBJECTS:opkiln_parser>)
target_include_directories(opkiln_objects PUBLIC include src ${PROJECT_SOURCE_DIR})
file(GLOB op_sources ops/*/*.cpp ops/*/*/*.cpp)
set_source_files_properties(${op_sources} ${derived} PROPERTIES INCLUDE_DIRECTORIES ${generated})
target_include_directories(opkiln_objects INTERFACE ${generated})
target_include_directories(opkiln_objects SYSTEM PRIVATE ${OPKILN_XXHASH_INCLUDE})
if(OPKILN_CUDA)
  target_include_directories(opkiln_objects SYSTEM PRIVATE ${OPKILN_CUDA_INCLUDE}
                                                           ${OPKILN_NVRTC_INCLUDE})
endif()
target_compile_definitions(opkiln_objects PRIVATE OPKILN_VERSION="${PROJECT_VERSION}")
# Whether a multiply and an add fuse decides a result's bits, so only the source may say.
target_compile_options(opkiln_objects PRIVATE -ffp-contract=off -fno-semantic-interposition)
target_link_libraries(opkiln_objects PUBLIC fmt::fmt hwy::hwy nlohmann_json::nlohmann_json
                                            Threads::Threads ${CMAKE_DL_LIBS})

# Not <chrono> or <filesystem>: they bring std::quoted, which calls of our quoted() would then find.
opkiln_precompile(opkiln_objects <algorithm> <array> <atomic> <cmath> <functional> <map> <memory>
                  <mutex> <optional> <set> <span> <stdexcept> <string> <variant> <vector>
                  <fmt/core.h>)

# Code that waits for a disk or a compiler gains nothing from a slower build.
set(cold ${sources})
list(FILTER cold INCLUDE REGEX
     "/src/(storage/|deploy/call_|[a-z]+/(bundle_|c_source|definition|disk_cache|export|file|request))")
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

add_library(opkiln SHARED)
add_library(opkiln::opkiln ALIAS opkiln)
target_link_libraries(opkiln PRIVATE opkiln_objects)
# Never unloaded, since its threads and a captured graph's code outlive dlclose.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(opkiln PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete
                                   LINKER:--version-script=${exports})
set_target_properties(opkiln PROPERTIES LINK_DEPENDS ${exports})
target_compile_features(opkiln INTERFACE cxx_std_20)
target_include_directories(opkiln INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<BUILD_INTERFACE:${generated}/include>)

# A wheel's prefix is its Python package. It holds no links, so the library has one name.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  # As RPATH, for the reason that python/CMakeLists.txt gives.
  set_target_properties(opkiln PROPERTIES INSTALL_RPATH $ORIGIN)
  target_link_options(opkiln PRIVATE LINKER:--disable-new-dtags)
else()
  # The C ABI only grows, so its number never changes. exports.map guards that of C++.
  set_target_properties(opkiln PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
