ebb_test(map)
ebb_test(pages WRAP ebb_os_memory_move)
ebb_test(store SOURCES scratch.c
         WRAP ebb_queue_reserve ebb_queue_gather ebb_os_file_write_out ebb_os_memory_move)
ebb_test(ram SOURCES job.c scratch.c
         WRAP ebb_os_process_usage ebb_os_process_lag_bytes ebb_os_memory_move ebb_os_trap_set
              ebb_os_source_shed ebb_queue_free_bytes)
ebb_test(lag SOURCES scratch.c WRAP pread64 ebb_os_text_number)
ebb_test(search SOURCES scratch.c WRAP ebb_os_process_presence)
