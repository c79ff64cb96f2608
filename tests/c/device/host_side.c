#include "host_side.h"

#include "base/error.h"
#include "base/numbers.h"
#include "opened.h"

host_side host;

/* A request uses its buffer from its start until it has been waited for. */
static struct {
    ebb_ticket ticket;
    ebb_request request;
} under_way[4096];
static size_t under_way_count;

ebb_status __real_ebb_queue_submit(ebb_queue *queue, const ebb_request *requests, size_t count,
                                   ebb_ticket *tickets);
ebb_status __wrap_ebb_queue_submit(ebb_queue *queue, const ebb_request *requests, size_t count,
                                   ebb_ticket *tickets) {
    standin_host_access(requests->buffer, requests->size_bytes, requests->direction == EBB_READ);
    EBB_TRY(__real_ebb_queue_submit(queue, requests, count, tickets));
    assert_true(count == 1 && under_way_count < sizeof under_way / sizeof *under_way);
    under_way[under_way_count].ticket = *tickets;
    under_way[under_way_count++].request = *requests;
    return EBB_OK;
}

/* The host's way to submit. */
ebb_status __wrap_ebb_queue_gather(ebb_queue *queue, const ebb_request *request,
                                   ebb_ticket *ticket) {
    return __wrap_ebb_queue_submit(queue, request, 1, ticket);
}

ebb_status __real_ebb_queue_wait(ebb_queue *queue, ebb_ticket ticket);
ebb_status __wrap_ebb_queue_wait(ebb_queue *queue, ebb_ticket ticket) {
    size_t i = 0;
    while (i < under_way_count && under_way[i].ticket != ticket) {
        i++;
    }
    assert_true(i < under_way_count);
    ebb_request request = under_way[i].request;
    under_way[i] = under_way[--under_way_count];
    EBB_TRY(__real_ebb_queue_wait(queue, ticket));
    standin_host_access(request.buffer, request.size_bytes, request.direction == EBB_READ);
    if (request.direction == EBB_READ && host.damages_reads) {
        *(char *)request.buffer ^= 1;
    }
    if (request.direction == EBB_WRITE && host.fails_writes) {
        return ebb_fail(EBB_IO, "the disk is unwell");
    }
    return EBB_OK;
}

uint32_t __real_ebb_crc32c_threaded(uint32_t crc, const void *data, size_t size_bytes);
uint32_t __wrap_ebb_crc32c_threaded(uint32_t crc, const void *data, size_t size_bytes) {
    standin_host_access(data, size_bytes, false);
    return __real_ebb_crc32c_threaded(crc, data, size_bytes);
}

ebb_status __wrap_ebb_adamw_update(const ebb_adamw_options *options,
                                   const ebb_adamw_arrays *arrays) {
    const float *state[] = {arrays->exp_avg, arrays->exp_avg_sq, arrays->max_exp_avg_sq,
                            arrays->master};
    size_t count = arrays->count;
    for (size_t i = 0; count > 0 && i < sizeof state / sizeof *state; i++) {
        standin_host_access(state[i], state[i] ? count * sizeof(float) : 0, true);
    }
    standin_host_access(arrays->parameter, count * ebb_dtype_bytes(arrays->dtype), true);
    standin_host_access(arrays->gradient, count * ebb_dtype_bytes(arrays->gradient_dtype), false);
    return __real_ebb_adamw_update(options, arrays);
}

void *__real_ebb_os_buffer_map(size_t size_bytes);
void *__wrap_ebb_os_buffer_map(size_t size_bytes) {
    host.map_count++;
    host.mapped_bytes += size_bytes;
    host.peak_mapped_bytes = ebb_max(host.peak_mapped_bytes, host.mapped_bytes);
    return __real_ebb_os_buffer_map(size_bytes);
}

void __real_ebb_os_buffer_unmap(void *buffer, size_t size_bytes);
void __wrap_ebb_os_buffer_unmap(void *buffer, size_t size_bytes) {
    host.mapped_bytes -= size_bytes;
    __real_ebb_os_buffer_unmap(buffer, size_bytes);
}
