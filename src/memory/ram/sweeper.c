/* The thread that writes stray pages back where no hook comes for a long time, as in a stock
 * optimizer's step or in load_state_dict. It works only while the budget is in danger. */

#include "memory/ram/internal.h"
#include "os/clock.h"
#include "os/memory.h"
#include "os/thread.h"

#define MILLISECOND_NS UINT64_C(1000000)
#define SHORT_PAUSE_NS (2 * MILLISECOND_NS)
#define LONG_PAUSE_NS (20 * MILLISECOND_NS)
#define CALM_AFTER_NS (1000 * MILLISECOND_NS)
#define ABANDONED_AFTER_NS (100 * MILLISECOND_NS)
#define NOTABLE_BYTES EBB_MIB

/* The resident size without the pages that stray reads have added, which the kernel can reclaim. */
static size_t firm_bytes(ebb_ram *ram) {
    ebb_usage usage;
    if (ebb_os_process_usage(&ram->store.process, &usage) != EBB_OK) {
        return 0;
    }
    return usage.resident_bytes - ebb_excess(usage.file_bytes, ram->store.swept.file_bytes);
}

/* Notes in each chunk when it last gained written pages. Returns the latest such time. */
static uint64_t look(ebb_ram *ram, uint64_t now_ns) {
    uint64_t latest_ns = 0;
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        EBB_EACH_CHUNK (chunk, block) {
            size_t written_bytes =
                ebb_may_write_back(chunk) ? ebb_store_stray_pages(&ram->store, chunk).own_bytes : 0;
            chunk->stray_ns = written_bytes > chunk->stray_bytes ? now_ns : chunk->stray_ns;
            chunk->stray_bytes = written_bytes;
            latest_ns = ebb_max(latest_ns, chunk->stray_ns);
        }
    }
    return latest_ns;
}

/* The writer may be a system call, which a trap would fail. So it must have gone on to another
 * chunk, and if this one is not full, long ago: there may be several writers. */
static bool is_left_behind(const ebb_chunk *chunk, uint64_t latest_ns) {
    bool full = chunk->stray_bytes >= ebb_chunk_used_bytes(chunk);
    return chunk->stray_bytes > 0 && chunk->stray_ns + (full ? 0 : ABANDONED_AFTER_NS) < latest_ns;
}

/* A writer has to read each page first, so without read-ahead it is slower than writing back. */
static void set_brake(ebb_ram *ram, bool on) {
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        if (block->extent) {
            ebb_os_memory_read_ahead(block->address, block->base.size_bytes, !on);
        }
    }
}

static void write_back_behind_writers(ebb_ram *ram, uint64_t now_ns) {
    const ebb_budget *budget = &ram->budget;
    size_t most_bytes = budget->total_bytes + budget->margin_bytes;
    uint64_t latest_ns = look(ram, now_ns);
    ebb_batch batch = {0};
    bool braking = false;
    EBB_EACH_STORED_BLOCK (block, &ram->store) {
        EBB_EACH_CHUNK (chunk, block) {
            if (!is_left_behind(chunk, latest_ns)) {
                continue;
            }
            if (!braking && firm_bytes(ram) > most_bytes) {
                braking = true;
                set_brake(ram, true);
            }
            ebb_write_back(ram, &batch, chunk);
        }
    }
    ebb_write_back_batch(ram, &batch);
    if (braking) {
        set_brake(ram, false);
    }
}

/* Returns how long to wait for the next turn. */
static uint64_t take_turn(ebb_ram *ram) {
    ebb_sweeper *self = &ram->sweeper;
    const ebb_budget *budget = &ram->budget;
    uint64_t now_ns = ebb_os_now_ns();
    size_t size_bytes = firm_bytes(ram);
    size_t headroom_bytes = ebb_sched_is_inside(&ram->sched) ? 0 : budget->margin_bytes / 2;
    self->least_bytes = ebb_min(self->least_bytes, size_bytes);
    if (size_bytes >= self->least_bytes + NOTABLE_BYTES) {
        self->least_bytes = size_bytes;
        self->roused_ns = now_ns;
        if (size_bytes + headroom_bytes > budget->total_bytes &&
            !ebb_sched_has_failed(&ram->sched)) {
            write_back_behind_writers(ram, now_ns);
        }
    }
    bool calm = ebb_sched_is_inside(&ram->sched) || now_ns > self->roused_ns + CALM_AFTER_NS;
    return calm ? LONG_PAUSE_NS : SHORT_PAUSE_NS;
}

static bool has_work(const ebb_ram *ram) {
    return ram->sched.is_open && ram->store.private_count > 0;
}

static void *run(void *argument) {
    ebb_ram *ram = argument;
    ebb_sweeper *self = &ram->sweeper;
    omp_set_num_threads(1); /* its checksums are not worth a second team of threads */
    ebb_sched_lock(&ram->sched);
    while (self->running && pthread_equal(self->thread, pthread_self())) {
        if (has_work(ram)) {
            ebb_os_thread_wait(&self->wake, &ram->sched.lock, take_turn(ram));
        } else {
            pthread_cond_wait(&self->wake, &ram->sched.lock);
        }
    }
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    return NULL;
}

void ebb_init_sweeper(ebb_ram *ram) {
    ram->sweeper = (ebb_sweeper){0};
    ebb_os_thread_init_condition(&ram->sweeper.wake);
}

ebb_status ebb_start_sweeper(ebb_ram *ram) {
    int result = ebb_os_thread_start(&ram->sweeper.thread, "ebbtide-sweeper", run, ram);
    ram->sweeper.running = result == 0;
    return result == 0 ? EBB_OK : ebb_fail_errno(EBB_NO_MEMORY, -result, "cannot start a thread");
}

void ebb_wake_sweeper(ebb_ram *ram) {
    if (has_work(ram)) {
        ram->sweeper.roused_ns = ebb_os_now_ns();
        pthread_cond_broadcast(&ram->sweeper.wake);
    }
}

void ebb_stop_sweeper(ebb_ram *ram) {
    ebb_sweeper *self = &ram->sweeper;
    if (self->running) {
        pthread_t thread = self->thread;
        self->running = false;
        pthread_cond_broadcast(&self->wake);
        (void)ebb_sched_unlock(&ram->sched, EBB_OK);
        pthread_join(thread, NULL);
        ebb_sched_lock(&ram->sched);
    }
}
