ebb_test(capacity SOURCES mock_root.c)
ebb_test(filesystem SOURCES mock_root.c WRAP statfs64)
ebb_test(source WRAP ebb_os_memory_page_out)
ebb_test(trap)
