# The generator, run on declarations that use every feature, and a test of the header it writes.
add_executable(opkiln_generate_sample sample_ops.cpp)
target_link_libraries(opkiln_generate_sample PRIVATE opkiln_generator)

set(folder ${CMAKE_CURRENT_BINARY_DIR})
set(outputs ${folder}/sample_ops.hpp ${folder}/sample_ops.pyi ${folder}/sample_ops.md)
add_custom_command(OUTPUT ${outputs} COMMAND opkiln_generate_sample ${outputs}
                   DEPENDS opkiln_generate_sample VERBATIM)

add_executable(opkiln_generate_test generate_test.cpp sample_ops.cpp ${outputs})
target_include_directories(opkiln_generate_test PRIVATE ${folder})
target_link_libraries(opkiln_generate_test PRIVATE opkiln_objects opkiln_test_support)
add_test(NAME opkiln_generate_test COMMAND opkiln_generate_test)
