#include "allocator.h"

#include <string.h>

#include "base/numbers.h"
#include "kernels.h"

enum {
    ALIGNMENT_BYTES = 512
};

ebb_device_address allocator_take(allocator *self, size_t size_bytes) {
    ebb_device_address address = self->arena.address;
    size_t i = 0;
    for (; i < self->count && address + size_bytes > self->taken[i].address; i++) {
        address = self->taken[i].address + ebb_round_up(self->taken[i].size_bytes, ALIGNMENT_BYTES);
    }
    if (self->count == MOST_ALLOCATIONS ||
        address + size_bytes > self->arena.address + self->arena.size_bytes) {
        return 0;
    }
    memmove(&self->taken[i + 1], &self->taken[i], (self->count++ - i) * sizeof(allocation));
    self->taken[i] = (allocation){address, size_bytes};
    return address;
}

size_t allocator_give(allocator *self, ebb_device_address address) {
    for (size_t i = 0; i < self->count; i++) {
        size_t size_bytes = self->taken[i].size_bytes;
        if (self->taken[i].address == address) {
            memmove(&self->taken[i], &self->taken[i + 1], (--self->count - i) * sizeof(allocation));
            launch_poison(self->stream, address, size_bytes);
            return size_bytes;
        }
    }
    return 0;
}
