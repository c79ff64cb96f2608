/* Computations for the stand-in's streams. They run later, on the stream's own thread. */
#ifndef EBB_TEST_KERNELS_H
#define EBB_TEST_KERNELS_H

#include "memory/device/device.h"
#include "tasks/adamw.h"

typedef struct view {
    ebb_device_address address;
    size_t count;
    ebb_dtype dtype;
} view;

void launch_poison(ebb_device_stream stream, ebb_device_address address, size_t size_bytes);
void launch_random(ebb_device_stream stream, view out, uint64_t seed);

/* Every element of both inputs goes into `out`, in place of what was there or added to it. */
void launch_mix(ebb_device_stream stream, view out, view a, view b, bool accumulate);

/* The results are there once the stream has been waited for. */
void launch_sum_squares(ebb_device_stream stream, view in, double *sum);
void launch_checksum(ebb_device_stream stream, view in, uint32_t *checksum);

void launch_update(ebb_device_stream stream, const ebb_adamw_task *task, const ebb_slice *slice);

#endif
