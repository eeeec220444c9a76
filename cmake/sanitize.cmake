# Applies OPKILN_SANITIZE to everything that this build compiles, fetched packages included.
if(OPKILN_SANITIZE)
  add_compile_options(-fsanitize=${OPKILN_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${OPKILN_SANITIZE})
  if(OPKILN_SANITIZE MATCHES address)
    # An index past the end of a span or of an inner array lands in memory that ASan takes as valid.
    add_compile_definitions(_GLIBCXX_ASSERTIONS)
    # Watching the scope of every vector in an unrolled loop takes minutes to compile.
    file(GLOB cpu_kernels ops/*/cpu*.cpp ops/*/cpu/*.cpp)
    set_source_files_properties(${cpu_kernels} PROPERTIES
                                COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
  endif()
endif()
