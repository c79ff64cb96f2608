set(job_sources ../ram/job.c ../ram/scratch.c ../io/rig.c small_job.c)
set(job_wraps ebb_os_process_usage ebb_os_process_lag_bytes)

ebb_test(sweep SOURCES ${job_sources} inject.c
         WRAP aligned_alloc calloc free malloc realloc strdup ebb_os_thread_start ebb_os_thread_nap
              ebb_os_memory_map_file ebb_os_memory_map_zeros ebb_os_memory_move
              ebb_os_memory_reserve ebb_os_memory_unmap ebb_os_process_open ${job_wraps}
              ebb_os_file_allocate ebb_os_file_create_and_unlink ebb_os_file_inspect
              ebb_os_file_open_unnamed ebb_os_file_read ebb_os_file_resize ebb_os_file_set_direct
              ebb_os_file_write ebb_os_file_write_out ebb_os_file_create ebb_os_file_open
              ebb_os_file_sync ebb_os_ring_add ebb_os_ring_enter ebb_os_ring_open ebb_os_ring_reap
              ebb_os_trap_freeze ebb_os_trap_set)
# A sanitizer makes each run several times as slow.
if(EBB_SANITIZE)
  set(stride 7)
else()
  set(stride 1)
endif()
target_compile_definitions(test_sweep PRIVATE DEFAULT_STRIDE=${stride})
ebb_test(confined SOURCES ${job_sources} WRAP ${job_wraps})
ebb_test(soak SOURCES ${job_sources} WRAP ${job_wraps})
ebb_test(copy_on_write SOURCES ${job_sources} WRAP ${job_wraps} fstatfs64 ioctl)
