# Writes into `folder` the C++ that follows from the .op files under `root`/ops, and the text of the
# device headers. Sets `derived` to those files.
function(opkiln_derive root folder derived)
  file(GLOB declarations CONFIGURE_DEPENDS RELATIVE ${root} ${root}/ops/*/*.op)
  set(patterns tile/*.cuh tile/*/*.cuh ops/*/*.cuh ops/*/*/*.cuh src/*/*.cuh)
  list(TRANSFORM patterns PREPEND ${root}/)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${root} ${patterns})
  list(APPEND headers ${declarations})
  list(TRANSFORM headers PREPEND ${root}/ OUTPUT_VARIABLE inputs)

  set(outputs families.cpp formulas.cpp embedded_headers.cpp)
  foreach(declaration ${declarations})
    cmake_path(GET declaration PARENT_PATH family)
    list(APPEND outputs ${family}/declared.hpp ${family}/arguments.hpp)
  endforeach()
  list(TRANSFORM outputs PREPEND ${folder}/)
  set(embed ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND opkiln_declare ${folder} ${declarations}
    COMMAND ${CMAKE_COMMAND} "-DHEADERS=${headers}" -DOUTPUT=${folder}/embedded_headers.cpp
            -P ${embed}
    DEPENDS opkiln_declare ${inputs} ${embed}
    WORKING_DIRECTORY ${root}
    COMMENT "Deriving C++ from the .op files"
    VERBATIM)
  set(${derived} ${outputs} PARENT_SCOPE)
endfunction()
