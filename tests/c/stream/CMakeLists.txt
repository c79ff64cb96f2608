ebb_test(stream WRAP ebb_os_file_allocate ebb_os_file_read ebb_os_file_write ebb_os_file_write_out
                     ebb_os_file_sync)
