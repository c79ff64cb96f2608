/* The thread that keeps the budget while code sweeps over evicted chunks with no hook.
 *
 * Such code reads one page at a time, until the sweeper has found it and requested the chunks ahead
 * of it. The sweeper requests only what fits, and makes room by clearing up behind. So if it falls
 * behind or gets no processor, the sweep slows down and the process hardly grows. */

#include "memory/ram/internal.h"
#include "os/clock.h"
#include "os/thread.h"

#define MILLISECOND_NS UINT64_C(1000000)
#define BUSY_PAUSE_NS (MILLISECOND_NS / 2)
#define SHORT_PAUSE_NS (2 * MILLISECOND_NS)
#define LONG_PAUSE_NS (20 * MILLISECOND_NS)
#define BUSY_FOR_NS (20 * MILLISECOND_NS)
#define CALM_AFTER_NS (1000 * MILLISECOND_NS)
#define ABANDONED_AFTER_NS (100 * MILLISECOND_NS)
#define SLACK_BYTES EBB_MIB
#define LEAST_SWEPT_BYTES ((size_t)32 << 10)
#define AHEAD_BYTES (8 * EBB_MIB)

enum {
    SEARCHED_CHUNKS = 256 /* in one turn */
};

#define EACH_WATCHED_CHUNK(chunk, ram)                                         \
    EBB_EACH (ebb_ram_block, block, (ram)->store.watchlist.blocks, watch_link) \
        EBB_EACH_CHUNK (chunk, block)

/* What a sweep may still add to the process in this chunk. */
static size_t untouched_bytes(const ebb_chunk *chunk) {
    size_t used_bytes = chunk->mapping == EBB_UNMAPPED ? 0 : ebb_chunk_used_bytes(chunk);
    return ebb_excess(used_bytes, ebb_presence_bytes(chunk->strays));
}

static bool is_active(const ebb_ram *ram, const ebb_chunk *chunk) {
    return chunk->stray_ns == ram->sweeper.latest_ns && ebb_presence_bytes(chunk->strays) > 0;
}

/* What stays free once the sweeps have had all that they are in, or that was requested for them.
 * Below zero if that does not fit. */
static int64_t free_bytes(ebb_ram *ram) {
    ebb_usage usage;
    if (ebb_os_process_usage(&ram->store.process, &usage) != EBB_OK) {
        return 0;
    }
    size_t taken_bytes = usage.resident_bytes;
    EACH_WATCHED_CHUNK (chunk, ram) {
        bool is_promised = is_active(ram, chunk) || ebb_store_is_requested(&ram->store, chunk);
        taken_bytes += is_promised ? untouched_bytes(chunk) : 0;
    }
    return (int64_t)ram->budget.total_bytes - (int64_t)(taken_bytes + SLACK_BYTES);
}

/* The writer may be a system call, which a trap would fail. So it must have gone on to another
 * chunk, and if this one is not full, long ago: there may be several writers. */
static bool is_left_behind(const ebb_ram *ram, const ebb_chunk *chunk) {
    ebb_presence pages = chunk->strays;
    bool is_full =
        (pages.own_bytes ? pages.own_bytes : pages.file_bytes) >= ebb_chunk_used_bytes(chunk);
    return (ebb_presence_bytes(pages) > 0 || ebb_store_is_requested(&ram->store, chunk)) &&
           chunk->stray_ns + (is_full ? 0 : ABANDONED_AFTER_NS) < ram->sweeper.latest_ns;
}

static bool can_be_shed(const ebb_chunk *chunk) {
    return chunk->mapping == EBB_MAPPED_SHARED ||
           (chunk->mapping == EBB_MAPPED_PRIVATELY && chunk->strays.own_bytes == 0 &&
            chunk->base.writers == 0);
}

/* Writing back takes memory, so what frees some comes first. */
static void clear_behind(ebb_ram *ram) {
    EACH_WATCHED_CHUNK (chunk, ram) {
        if (is_left_behind(ram, chunk) && can_be_shed(chunk)) {
            /* Filling new space reads nothing, so it would not be held up while this waits. */
            bool waits = chunk->mapping == EBB_MAPPED_SHARED && chunk->copy != EBB_COPY_EMPTY;
            ebb_shed(ram, chunk);
            ebb_defer(ram, ebb_store_drop_cached_copy(&ram->store, chunk, waits));
        }
    }
    int64_t fitting = free_bytes(ram) / (int64_t)ram->store.chunk_bytes;
    ebb_batch batch = {.capacity = fitting > 1 ? ebb_min((size_t)fitting, EBB_BATCH_CHUNKS) : 1};
    EACH_WATCHED_CHUNK (chunk, ram) {
        if (is_left_behind(ram, chunk) && ebb_may_write_back(chunk)) {
            ebb_write_back(ram, &batch, chunk);
        }
    }
    ebb_write_back_batch(ram, &batch);
}

/* Until the next hook, which sets the pool's limit anew. */
static void shrink_pool(ebb_ram *ram, size_t size_bytes) {
    ebb_pages *pages = &ram->store.pages;
    pages->limit_bytes = ebb_min(pages->limit_bytes, ebb_excess(pages->held_bytes, size_bytes));
    (void)ebb_sched_make_room(&ram->sched, 0, EBB_REACH_ALL);
    ebb_pages_trim(pages, pages->limit_bytes);
}

/* Returns what is free, apart from one chunk for writing back. Evicting is the last resort, since
 * the sweep may be on its way to those very chunks. Until a model runs, mere pages of files are no
 * reason for it. */
static int64_t make_room(ebb_ram *ram) {
    ebb_pages *pages = &ram->store.pages;
    int64_t chunk_bytes = (int64_t)ram->store.chunk_bytes;
    int64_t room_bytes = free_bytes(ram) - chunk_bytes;
    if (room_bytes < (int64_t)AHEAD_BYTES && pages->idle_bytes > 0) {
        ebb_pages_trim(pages, ebb_excess(pages->held_bytes, 4 * AHEAD_BYTES));
        room_bytes = free_bytes(ram) - chunk_bytes;
    }
    if (room_bytes < 0) {
        clear_behind(ram);
        room_bytes = free_bytes(ram) - chunk_bytes;
    }
    if (room_bytes < 0 && (ram->sched.training || ram->store.watchlist.known.own_bytes > 0)) {
        shrink_pool(ram, (size_t)-room_bytes + AHEAD_BYTES);
        room_bytes = free_bytes(ram) - chunk_bytes;
    }
    return room_bytes;
}

static void request(ebb_ram *ram, ebb_chunk *chunk) {
    if (chunk->mapping != EBB_UNMAPPED && !ebb_store_is_requested(&ram->store, chunk)) {
        ebb_store_request(&ram->store, chunk);
    }
}

/* One chunk at a time for each sweep, so that they share the room. Returns what is left of it. */
static int64_t request_ahead(ebb_ram *ram, int64_t room_bytes) {
    size_t reach = ebb_divide_up(AHEAD_BYTES, ram->store.chunk_bytes);
    for (size_t distance = 1; distance <= reach; distance++) {
        EACH_WATCHED_CHUNK (chunk, ram) {
            if (!is_active(ram, chunk) || !ebb_store_is_requested(&ram->store, chunk) ||
                ebb_piece_index(&chunk->base) + distance >= block->base.piece_count) {
                continue;
            }
            ebb_chunk *next = chunk + distance;
            int64_t size_bytes = (int64_t)untouched_bytes(next);
            bool is_new =
                ebb_presence_bytes(next->strays) == 0 && !ebb_store_is_requested(&ram->store, next);
            if (is_new && size_bytes <= room_bytes) {
                request(ram, next);
                next->stray_ns = chunk->stray_ns;
                room_bytes -= size_bytes;
            }
        }
    }
    return room_bytes;
}

/* The first chunk that a sweep is in and that can be fetched. A few pages are no sweep. */
static ebb_chunk *find_escortable(ebb_ram *ram) {
    EACH_WATCHED_CHUNK (chunk, ram) {
        if (is_active(ram, chunk) && ebb_may_escort(ram, chunk) &&
            ebb_presence_bytes(chunk->strays) >= LEAST_SWEPT_BYTES && untouched_bytes(chunk) > 0) {
            return chunk;
        }
    }
    return NULL;
}

/* The pool's limit is from the last hook, and knows nothing of the stray pages since. */
static bool escort(ebb_ram *ram, ebb_chunk *reached) {
    ebb_pages *pages = &ram->store.pages;
    size_t reserve_bytes = ram->budget.margin_bytes / 2;
    if (ebb_presence_bytes(ram->store.watchlist.known) > reserve_bytes) {
        clear_behind(ram);
    }
    int64_t most_bytes = (int64_t)pages->held_bytes + free_bytes(ram) - (int64_t)reserve_bytes;
    pages->limit_bytes = ebb_min(pages->limit_bytes, most_bytes > 0 ? (size_t)most_bytes : 0);
    return ebb_escort_from(ram, reached);
}

static void serve_sweeps(ebb_ram *ram) {
    ebb_chunk *reached = find_escortable(ram);
    bool escorts = !reached || escort(ram, reached);
    int64_t room_bytes = make_room(ram);
    EACH_WATCHED_CHUNK (chunk, ram) {
        if (is_active(ram, chunk) && !(escorts && ebb_may_escort(ram, chunk))) {
            request(ram, chunk);
        }
    }
    if (request_ahead(ram, room_bytes) < (int64_t)AHEAD_BYTES) {
        clear_behind(ram);
    }
}

/* A block that awaits its seal stays watched for the model thread. */
static bool is_of_interest(const ebb_ram *ram, const ebb_chunk *chunk) {
    return ebb_presence_bytes(chunk->strays) > 0 || ebb_store_is_requested(&ram->store, chunk) ||
           (chunk->copy == EBB_COPY_UNCHECKED && ebb_is_live(&chunk->block->base));
}

/* Notes when stray pages last grew, and lets go of the blocks that have none. */
static void review_watched(ebb_ram *ram) {
    EBB_EACH (ebb_ram_block, block, ram->store.watchlist.blocks, watch_link) {
        bool stays = false;
        EBB_EACH_CHUNK (chunk, block) {
            stays |= is_of_interest(ram, chunk);
            ram->sweeper.latest_ns = ebb_max(ram->sweeper.latest_ns, chunk->stray_ns);
        }
        if (!stays) {
            ebb_store_unwatch(&ram->store, block);
        }
    }
}

/* Growth is taken for no stray pages only after a whole round in which no sweep went on. */
static void search(ebb_ram *ram, const ebb_usage *usage, uint64_t now_ns) {
    ebb_store *store = &ram->store;
    /* Mere faults are most likely those of a sweep that was seen a moment ago. */
    bool is_followed =
        ebb_store_search_trails(store, now_ns) || now_ns < ram->sweeper.latest_ns + SHORT_PAUSE_NS;
    if (is_followed && !ebb_store_suspects_strays(store, usage)) {
        return;
    }
    if (now_ns < ram->sweeper.latest_ns + BUSY_FOR_NS) {
        store->watchlist.searched_count = 0;
    }
    if (ebb_store_search_on(store, now_ns, SEARCHED_CHUNKS)) {
        ebb_store_note_searched(store, usage);
    }
}

/* Major faults show a sweep that has not been found. Some kernels count none, and only grow. */
static void find_sweeps(ebb_ram *ram, uint64_t now_ns) {
    ebb_store *store = &ram->store;
    ebb_usage usage;
    bool is_exact = store->process.pagemap >= 0;
    if (is_exact) {
        ebb_store_look(store, now_ns);
    }
    if (ebb_os_process_usage(&store->process, &usage) != EBB_OK) {
        return;
    }
    bool has_faulted = is_exact && usage.major_faults != ram->sweeper.major_faults;
    ram->sweeper.major_faults = usage.major_faults;
    if (has_faulted || ebb_store_suspects_strays(store, &usage)) {
        if (!is_exact) {
            ebb_store_look(store, now_ns); /* only now, since a guess may always show growth */
        }
        search(ram, &usage, now_ns);
    }
    review_watched(ram);
}

/* Returns how long to wait for the next turn. */
static uint64_t take_turn(ebb_ram *ram) {
    ebb_sweeper *self = &ram->sweeper;
    uint64_t now_ns = ebb_os_now_ns();
    uint64_t before_ns = self->latest_ns;
    find_sweeps(ram, now_ns);
    if (self->latest_ns > before_ns) {
        serve_sweeps(ram);
    }
    if (now_ns < self->latest_ns + BUSY_FOR_NS) {
        return BUSY_PAUSE_NS;
    }
    bool is_roused =
        now_ns < self->latest_ns + CALM_AFTER_NS ||
        (now_ns < self->roused_ns + CALM_AFTER_NS && !ebb_sched_is_inside(&ram->sched));
    return is_roused ? SHORT_PAUSE_NS : LONG_PAUSE_NS;
}

static bool has_work(const ebb_ram *ram) {
    return ram->sched.is_open && ram->store.mapped_count > 0;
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
