# libopkiln. Sources are found by folder, so that a new op touches only its own.
set(generated ${PROJECT_BINARY_DIR}/generated)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp ops/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
# Only these files need NVIDIA's headers; one stand-in replaces them in a CPU-only build.
if(OPKILN_CUDA)
  file(GLOB binding CONFIGURE_DEPENDS src/cuda/nvidia/*.cpp)
else()
  set(binding src/cuda/absent/absent.cpp)
endif()

# Each folder of ops/ defines opkiln::<folder>::register_ops.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/ops ops/*)
foreach(family ${families})
  string(APPEND family_declarations "namespace ${family} { void register_ops(Registry&); }\n")
  string(APPEND family_calls "  ${family}::register_ops(registry);\n")
endforeach()
configure_file(cmake/builtin_ops.cpp.in ${generated}/builtin_ops.cpp @ONLY)

file(GLOB device_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     tile/*.cuh ops/*/*.cuh src/*/*.cuh)
add_custom_command(
  OUTPUT ${generated}/embedded_headers.cpp
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${device_headers}" -DOUTPUT=${generated}/embedded_headers.cpp
          -P cmake/embed.cmake
  DEPENDS ${device_headers} cmake/embed.cmake
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  VERBATIM)

# Tests of internals link these objects; everything else links the shared library.
add_library(opkiln_objects OBJECT ${sources} ${binding} ${generated}/builtin_ops.cpp
                                  ${generated}/embedded_headers.cpp)
target_include_directories(opkiln_objects PUBLIC include src ${PROJECT_SOURCE_DIR})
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

add_library(opkiln SHARED)
add_library(opkiln::opkiln ALIAS opkiln)
target_link_libraries(opkiln PRIVATE opkiln_objects)
target_link_options(opkiln PRIVATE LINKER:-Bsymbolic-functions)
target_compile_features(opkiln INTERFACE cxx_std_20)
target_include_directories(opkiln INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<BUILD_INTERFACE:${generated}/include>)

# A wheel keeps its library, headers and command inside the package.
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR opkiln/bin)
  set(CMAKE_INSTALL_LIBDIR opkiln/lib)
  set(CMAKE_INSTALL_INCLUDEDIR opkiln/include)
else()
  set_target_properties(opkiln PROPERTIES VERSION ${PROJECT_VERSION}
                                          SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
install(TARGETS opkiln)
install(DIRECTORY include/ TYPE INCLUDE)
