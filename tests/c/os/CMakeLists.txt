ebb_test(capacity SOURCES mock_root.c)
ebb_test(filesystem SOURCES mock_root.c WRAP statfs64)
ebb_test(trap)
