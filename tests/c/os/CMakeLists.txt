ebb_test(capacity SOURCES mock_root.c)
ebb_test(trap)
