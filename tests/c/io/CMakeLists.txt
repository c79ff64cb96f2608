ebb_test(queue SOURCES rig.c)
ebb_test(queue_arguments SOURCES rig.c)
ebb_test(backlog)
ebb_test(transfer_faults SOURCES rig.c
         WRAP ebb_os_file_read ebb_os_file_write ebb_os_file_write_out ebb_os_ring_add
              ebb_os_ring_enter ebb_os_ring_reap ebb_os_thread_nap)
ebb_test(swap_file_faults SOURCES rig.c
         WRAP calloc ebb_os_file_allocate ebb_os_file_create_and_unlink ebb_os_file_inspect
              ebb_os_file_open_unnamed ebb_os_file_set_direct ebb_os_file_write ebb_os_ring_open
              ebb_os_thread_start statx sync_file_range)

add_executable(bench_disk_queue ${PROJECT_SOURCE_DIR}/bench/disk_queue.c)
target_link_libraries(bench_disk_queue PRIVATE ebbtide_static)
set_target_properties(bench_disk_queue PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
