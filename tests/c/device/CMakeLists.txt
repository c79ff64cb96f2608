# Compiled once for all the tests here. The wrapped functions show the stand-in's checker what the
# host does to pinned memory.
add_library(device_rig OBJECT allocator.c host_side.c kernels.c rig.c training.c ../ram/scratch.c)
target_include_directories(device_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests/c)
target_link_libraries(device_rig PUBLIC ebb_opened)

function(device_test name)
  ebb_test(${name} WRAP ebb_queue_submit ebb_queue_gather ebb_queue_wait ebb_crc32c_threaded
                        ebb_adamw_update ebb_os_buffer_map ebb_os_buffer_unmap ${ARGN})
  target_link_libraries(test_${name} PRIVATE device_rig)
  # ThreadSanitizer does not understand OpenMP's barriers.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
  # These two are long, and under a sanitizer would add little to what the others show.
  if(NOT (EBB_SANITIZE AND name MATCHES "training|faults"))
    ebb_test_other_back_ends(${name} OMP_NUM_THREADS=1)
  endif()
endfunction()

device_test(device_training)
device_test(device_blocks)
device_test(device_sharing ebb_os_process_usage ebb_os_process_lag_bytes)
device_test(device_faults ebb_queue_reserve calloc)
device_test(device_waits ebb_stream_waits ebb_host_waits)
target_compile_definitions(test_device_waits PRIVATE DEVICE_SOURCES="${PROJECT_SOURCE_DIR}/src/memory/device")
ebb_test(device_advice)
