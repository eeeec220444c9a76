# Parsing the standard headers is over a quarter of the library's build, so it is done once. A
# compiler cache keeps nothing that uses the result unless it is set up to, as scripts/setup.sh does.
string(COMPARE EQUAL "${CMAKE_CXX_COMPILER_LAUNCHER}" "" is_uncached)
option(OPKILN_PRECOMPILE "Use precompiled headers, for a faster first build" ${is_uncached})

# These hide a missing #include from the build. `make lint` parses each file without them.
function(opkiln_precompile target)
  if(OPKILN_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE ${ARGN})
    # ccache needs this to see the header.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
endfunction()
