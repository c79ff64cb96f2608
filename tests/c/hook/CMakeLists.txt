# Bound lazily, which is the harder case: the loader fills a slot only at its first call.
add_library(c10_standin MODULE c10_standin.c)
set_target_properties(c10_standin PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(c10_standin PRIVATE -fsemantic-interposition -fno-inline)
target_link_options(c10_standin PRIVATE -Wl,-z,lazy)

add_executable(check_hook check_hook.c)
target_link_libraries(check_hook PRIVATE ebbtide_static)
add_test(NAME hook COMMAND check_hook $<TARGET_FILE:c10_standin>)
