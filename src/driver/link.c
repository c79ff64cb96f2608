#include "driver/link.h"

#include "base/error.h"
#include "os/memory.h"

enum {
    ROUNDS = 4
};

typedef struct probe {
    ebb_driver *device;
    size_t size_bytes;
    void *host;
    bool pinned;
    ebb_device_address memory;
    ebb_device_stream stream;
    ebb_device_event start, end;
} probe;

static ebb_status set_up(probe *rig) {
    ebb_driver *device = rig->device;
    EBB_TRY(ebb_os_memory_reserve(rig->size_bytes, &rig->host));
    EBB_TRY(device->table->host_pin(device, rig->host, rig->size_bytes));
    rig->pinned = true;
    EBB_TRY(device->table->memory_allocate(device, rig->size_bytes, &rig->memory));
    EBB_TRY(device->table->stream_create(device, &rig->stream));
    EBB_TRY(device->table->event_create(device, true, &rig->start));
    return device->table->event_create(device, true, &rig->end);
}

static void tear_down(probe *rig, ebb_error *error) {
    ebb_driver *device = rig->device;
    const ebb_driver_table *table = device->table;
    if (rig->stream) {
        ebb_error_keep(error, table->stream_synchronize(device, rig->stream));
        ebb_error_keep(error, table->stream_destroy(device, rig->stream));
    }
    ebb_error_keep(error, rig->start ? table->event_destroy(device, rig->start) : EBB_OK);
    ebb_error_keep(error, rig->end ? table->event_destroy(device, rig->end) : EBB_OK);
    ebb_error_keep(error, rig->memory ? table->memory_free(device, rig->memory) : EBB_OK);
    ebb_status unpinned = rig->pinned ? table->host_unpin(device, rig->host) : EBB_OK;
    ebb_error_keep(error, unpinned);
    if (rig->host && unpinned == EBB_OK) {
        ebb_os_memory_unmap(rig->host, rig->size_bytes);
    }
}

static ebb_status time_copy(const probe *rig, bool to_host, double *best_bytes_per_s) {
    ebb_driver *device = rig->device;
    const ebb_driver_table *table = device->table;
    uint64_t elapsed_ns = 0;
    EBB_TRY(table->event_record(device, rig->start, rig->stream));
    EBB_TRY(
        to_host
            ? table->copy_to_host(device, rig->host, rig->memory, rig->size_bytes, rig->stream)
            : table->copy_to_device(device, rig->memory, rig->host, rig->size_bytes, rig->stream));
    EBB_TRY(table->event_record(device, rig->end, rig->stream));
    EBB_TRY(table->event_synchronize(device, rig->end));
    EBB_TRY(table->event_elapsed(device, rig->start, rig->end, &elapsed_ns));
    double bytes_per_s = (double)rig->size_bytes * 1e9 / (double)(elapsed_ns ? elapsed_ns : 1);
    *best_bytes_per_s = bytes_per_s > *best_bytes_per_s ? bytes_per_s : *best_bytes_per_s;
    return EBB_OK;
}

static ebb_status measure(probe *rig, ebb_link_rates *rates) {
    EBB_TRY(set_up(rig));
    for (int round = 0; round < ROUNDS; round++) {
        EBB_TRY(time_copy(rig, false, &rates->to_device_bytes_per_s));
        EBB_TRY(time_copy(rig, true, &rates->to_host_bytes_per_s));
    }
    return EBB_OK;
}

ebb_status ebb_device_measure_link(ebb_driver *device, size_t size_bytes, ebb_link_rates *rates) {
    probe rig = {.device = device, .size_bytes = size_bytes};
    ebb_error first = {0};
    *rates = (ebb_link_rates){0};
    ebb_error_keep(&first, measure(&rig, rates));
    tear_down(&rig, &first);
    return ebb_error_raise(&first);
}
