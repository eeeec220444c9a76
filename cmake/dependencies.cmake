# Each package comes from the system if it is there, and otherwise from a pinned release.
include(FetchContent)

function(opkiln_dependency name repository tag)
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
    ${ARGN})
  FetchContent_MakeAvailable(${name})
  # Keeps a fetched package's own programs and files out of our build and install.
  if(${name}_SOURCE_DIR AND EXISTS ${${name}_SOURCE_DIR}/CMakeLists.txt)
    set_property(DIRECTORY ${${name}_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
  endif()
endfunction()

find_package(Threads REQUIRED)
opkiln_dependency(fmt fmtlib/fmt 11.1.4 FIND_PACKAGE_ARGS 9 GLOBAL)
opkiln_dependency(nlohmann_json nlohmann/json v3.11.3 FIND_PACKAGE_ARGS 3.11 GLOBAL)

foreach(extra CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${extra} OFF CACHE BOOL "")
endforeach()
opkiln_dependency(hwy google/highway 1.3.0 FIND_PACKAGE_ARGS GLOBAL)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

# xxHash is used as a header, and distributions ship no CMake package for it.
find_path(OPKILN_XXHASH_INCLUDE xxhash.h)
if(NOT OPKILN_XXHASH_INCLUDE)
  opkiln_dependency(xxhash Cyan4973/xxHash v0.8.3)
  FetchContent_GetProperties(xxhash SOURCE_DIR OPKILN_XXHASH_INCLUDE)
endif()

# Only headers: the driver and NVRTC are loaded at run time.
if(OPKILN_CUDA)
  set(cuda_hints $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)
  if(OPKILN_PYTHON)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import sys; print(*(p + '/nvidia/cu13' for p in sys.path if p), sep=';')"
      OUTPUT_VARIABLE wheel_hints OUTPUT_STRIP_TRAILING_WHITESPACE)
    list(PREPEND cuda_hints ${wheel_hints})
  endif()
  # Not cached: pip's build environments are temporary.
  find_path(OPKILN_CUDA_INCLUDE cuda.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
  find_path(OPKILN_NVRTC_INCLUDE nvrtc.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
  if(NOT OPKILN_CUDA_INCLUDE OR NOT OPKILN_NVRTC_INCLUDE)
    message(WARNING
      "cuda.h or nvrtc.h was not found, so this build runs on the CPU only. For the GPU back end, "
      "set CUDA_HOME to a CUDA toolkit, or run `pip install nvidia-cuda-runtime nvidia-cuda-nvrtc` "
      "and set CUDA_HOME to site-packages/nvidia/cu13.")
    set(OPKILN_CUDA OFF)
  endif()
endif()
