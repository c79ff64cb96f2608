#include "io/sweep.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "os/buffer.h"
#include "os/clock.h"

/* Nobody looks at the data, so requests take turns with as many buffers as can be in flight. */
typedef struct window {
    char *buffers;
    size_t buffer_count;
    size_t block_bytes;
    ebb_ticket *tickets; /* a ring, with 0 where nothing is outstanding */
} window;

static void fill_with_noise(uint64_t *words, size_t count) {
    uint64_t state = 1;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005ULL + 1442695040888963407ULL;
        words[i] = state ^ (state >> 32);
    }
}

static ebb_status settle(ebb_queue *queue, ebb_ticket *ticket) {
    ebb_ticket awaited = *ticket;
    *ticket = 0;
    return awaited != 0 ? ebb_queue_wait(queue, awaited) : EBB_OK;
}

static ebb_status issue(ebb_queue *queue, const window *slots, uint64_t start_ns,
                        ebb_sweep *sweep) {
    size_t block_count = sweep->range_bytes / slots->block_bytes;
    for (size_t i = 0; i < block_count * sweep->passes; i++) {
        size_t slot = i % sweep->outstanding;
        EBB_TRY(settle(queue, &slots->tickets[slot]));
        if (i > 0 && ebb_os_now_ns() - start_ns > sweep->limit_ns) {
            break;
        }
        char *buffer = slots->buffers + i % slots->buffer_count * slots->block_bytes;
        uint64_t offset = i % block_count * slots->block_bytes;
        ebb_request request = {sweep->direction, buffer, slots->block_bytes, offset};
        EBB_TRY(ebb_queue_submit(queue, &request, 1, &slots->tickets[slot]));
        sweep->moved_bytes += slots->block_bytes;
    }
    return EBB_OK;
}

static ebb_status time_sweep(ebb_queue *queue, const window *slots, ebb_sweep *sweep) {
    fill_with_noise((uint64_t *)slots->buffers,
                    slots->buffer_count * slots->block_bytes / sizeof(uint64_t));
    ebb_error first = {.status = EBB_OK};
    sweep->moved_bytes = 0;
    uint64_t start_ns = ebb_os_now_ns();
    ebb_error_keep(&first, issue(queue, slots, start_ns, sweep));
    for (size_t slot = sweep->outstanding; slot-- > 0;) {
        ebb_error_keep(&first, settle(queue, &slots->tickets[slot]));
    }
    sweep->elapsed_ns = ebb_max(1, ebb_os_now_ns() - start_ns);
    return ebb_error_raise(&first);
}

ebb_status ebb_sweep_run(ebb_queue *queue, ebb_sweep *sweep) {
    ebb_queue_info info = {.struct_size = sizeof info};
    EBB_TRY(ebb_queue_describe(queue, &info));
    window slots = {.buffer_count = info.depth, .block_bytes = info.block_bytes};
    /* Whole huge pages, as the page pool has: scattered small pages are slower to transfer. */
    size_t mapped_bytes = ebb_round_up(info.depth * info.block_bytes, EBB_HUGE_PAGE_BYTES);
    slots.tickets = calloc(sweep->outstanding, sizeof *slots.tickets);
    slots.buffers = slots.tickets ? ebb_os_buffer_map(mapped_bytes) : NULL;
    if (!slots.buffers) {
        free(slots.tickets);
        return ebb_out_of_memory("measuring the disk");
    }
    ebb_status status = time_sweep(queue, &slots, sweep);
    ebb_os_buffer_unmap(slots.buffers, mapped_bytes);
    free(slots.tickets);
    return status;
}
