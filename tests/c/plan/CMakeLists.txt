ebb_test(plan SOURCES sketch.c transformer.c)
ebb_test(plan_out_of_memory SOURCES sketch.c transformer.c WRAP malloc calloc)
ebb_test(remedy SOURCES sketch.c transformer.c)
ebb_test(simulate SOURCES sketch.c)
ebb_test(plan_properties SOURCES sketch.c)

add_executable(bench_plan ${PROJECT_SOURCE_DIR}/bench/plan.c sketch.c transformer.c)
target_include_directories(bench_plan PRIVATE .)
target_link_libraries(bench_plan PRIVATE ebbtide_static)
