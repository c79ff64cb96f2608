# Compiled once for all the tests here. The wrapped functions show the stand-in's checker what the
# host does to pinned memory.
add_library(tier_rig OBJECT allocator.c host_side.c kernels.c rig.c training.c ../ram/scratch.c)
target_include_directories(tier_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests/c)
target_link_libraries(tier_rig PUBLIC ebbtide_static ebb_standin PkgConfig::CMOCKA)

function(tier_test name)
  ebb_test(${name} WRAP ebb_queue_submit ebb_queue_gather ebb_queue_wait ebb_crc32c_threaded
                        ebb_adamw_update ebb_os_buffer_map ebb_os_buffer_unmap ${ARGN})
  target_link_libraries(test_${name} PRIVATE tier_rig)
  # ThreadSanitizer does not understand OpenMP's barriers.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
endfunction()

tier_test(tier_training)
tier_test(tier_blocks)
tier_test(tier_sharing ebb_os_process_usage)
tier_test(tier_faults ebb_queue_reserve calloc)
tier_test(tier_waits ebb_stream_waits ebb_host_waits)
target_compile_definitions(test_tier_waits PRIVATE TIER_SOURCES="${PROJECT_SOURCE_DIR}/src/memory/device")
ebb_test(tier_advice)
