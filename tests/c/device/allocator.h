/* A caching allocator for one stream, like PyTorch's: freed memory is handed out again at once,
 * while earlier work on that stream may still be using it. Freeing also poisons it, in stream
 * order.
 */
#ifndef EBB_TEST_ALLOCATOR_H
#define EBB_TEST_ALLOCATOR_H

#include "driver/driver.h"

enum {
    MOST_ALLOCATIONS = 2048
};

typedef struct allocation {
    ebb_device_address address;
    size_t size_bytes;
} allocation;

typedef struct allocator {
    ebb_device_stream stream;
    allocation arena;
    allocation taken[MOST_ALLOCATIONS]; /* by address */
    size_t count;
} allocator;

/* 0 if there is no room. */
ebb_device_address allocator_take(allocator *self, size_t size_bytes);

/* Its size, or 0 if it is another allocator's. */
size_t allocator_give(allocator *self, ebb_device_address address);

#endif
