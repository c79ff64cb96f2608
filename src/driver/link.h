/* Times the link between a device and pinned host memory. */
#ifndef EBB_DRIVER_LINK_H
#define EBB_DRIVER_LINK_H

#include "driver/driver.h"

typedef struct ebb_link_rates {
    double to_host_bytes_per_s;
    double to_device_bytes_per_s;
} ebb_link_rates;

/* The best of a few copies of `size_bytes`, which is whole pages, one way at a time. It takes that
 * much memory on both sides meanwhile. */
ebb_status ebb_device_measure_link(ebb_driver *device, size_t size_bytes, ebb_link_rates *rates);

#endif
