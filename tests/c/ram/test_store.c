/* Each moment at which a write that no hook announced could be lost, or taken for damage. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "io/queue_files.h"
#include "memory/ram/store/store.h"
#include "os/memory.h"
#include "scratch.h"
#include "testing.h"

#define CHUNK_BYTES (2 * EBB_MIB)

static ebb_store store;
static ebb_ram_block *block;
static ebb_chunk *chunk;
static bool disk_is_full;
static bool kernel_cannot_move;
static atomic_bool server_is_down;
static atomic_bool server_is_behind; /* it lacks what was written through a shared mapping */

bool __real_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source);
bool __wrap_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source) {
    return !kernel_cannot_move && __real_ebb_os_memory_move(from, to, size_bytes, keep_source);
}

ebb_status __real_ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes);
ebb_status __wrap_ebb_queue_reserve(ebb_queue *queue, uint64_t offset, uint64_t size_bytes) {
    if (disk_is_full) {
        return ebb_fail(EBB_DISK_FULL, "the disk is full");
    }
    return __real_ebb_queue_reserve(queue, offset, size_bytes);
}

int __real_ebb_os_file_write_out(int file, uint64_t offset, uint64_t size_bytes);
int __wrap_ebb_os_file_write_out(int file, uint64_t offset, uint64_t size_bytes) {
    server_is_behind = server_is_behind && server_is_down;
    return server_is_down ? -EIO : __real_ebb_os_file_write_out(file, offset, size_bytes);
}

ebb_status __real_ebb_queue_gather(ebb_queue *, const ebb_request *, ebb_ticket *);
ebb_status __wrap_ebb_queue_gather(ebb_queue *queue, const ebb_request *request,
                                   ebb_ticket *ticket) {
    if (server_is_behind) {
        return ebb_fail(EBB_INVALID, "a transfer would pass dirty pages");
    }
    return __real_ebb_queue_gather(queue, request, ticket);
}

static bool is_legal(const ebb_chunk *it) {
    bool current = it->copy == EBB_COPY_CURRENT || it->copy == EBB_COPY_SUMMED;
    bool unmapped = it->mapping == EBB_UNMAPPED;
    if (it->state == EBB_BLANK || ebb_chunk_is_dirty(it)) {
        return it->copy == EBB_COPY_NONE && unmapped;
    }
    if (ebb_chunk_is_resident(it)) {
        return (current || it->copy == EBB_COPY_EXPOSED) && unmapped;
    }
    if (it->block->stranded) {
        return it->state == EBB_ABSENT &&
               (it->copy == EBB_COPY_UNCHECKED || it->copy == EBB_COPY_DAMAGED);
    }
    if (it->mapping == EBB_MAPPED_SHARED) {
        return it->state == EBB_ABSENT &&
               (it->copy == EBB_COPY_EMPTY || it->copy == EBB_COPY_UNCHECKED);
    }
    return current || it->copy == EBB_COPY_DAMAGED;
}

/* Holds every chunk against the invariants in block.h, and passes an operation's status on. */
static ebb_status checked(ebb_status status) {
    EBB_EACH_STORED_BLOCK (each, &store) {
        EBB_EACH_CHUNK (it, each) {
            assert_true(is_legal(it));
            assert_true((it->ticket != 0) ==
                        (it->state == EBB_WRITING || it->state == EBB_FETCHING));
            assert_true(!it->trap.set || ebb_chunk_is_resident(it));
            assert_true(it->copy == EBB_COPY_NONE || it->extent || each->stranded);
            assert_true(it->copy != EBB_COPY_SUMMED || ebb_is_live(&each->base));
            assert_true(!it->kept_file || (it->mapping == EBB_MAPPED_SHARED && each->stranded));
        }
    }
    return status;
}

static void make_movable(ebb_role role) {
    block->base.role = role;
    block->base.movable = true;
    EBB_EACH_CHUNK (each, block) {
        ebb_store_count(&store, each, true);
    }
}

static int open_with_a_parameter(void **state) {
    (void)state;
    store = (ebb_store){0};
    kernel_cannot_move = false;
    server_is_down = false;
    server_is_behind = false;
    assert_ok(ebb_store_open(&store, scratch_disk(), CHUNK_BYTES));
    store.pages.limit_bytes = EBB_GIB;
    assert_ok(checked(ebb_store_create(&store, 2 * CHUNK_BYTES + 5000, EBB_BORN_RESIDENT, &block)));
    make_movable(EBB_ROLE_PARAMETER);
    chunk = &block->chunks[1];
    fill_pattern(chunk->address, CHUNK_BYTES, 1);
    return 0;
}

static int close_store(void **state) {
    (void)state;
    (void)checked(ebb_store_close(&store, SIZE_MAX));
    ebb_store_destroy(&store, block);
    ebb_map_free(&store.by_address);
    assert_int_equal(store.pages.held_bytes + store.mapped_count, 0);
    assert_null(store.kept_files.first);
    return 0;
}

static void evict(void) {
    assert_ok(checked(ebb_store_start_write(&store, chunk)));
    assert_ok(checked(ebb_store_finish_write(&store, chunk)));
    assert_ok(checked(ebb_store_release(&store, chunk)));
    assert_int_equal(chunk->state, EBB_ABSENT);
}

static ebb_status fetch(void) {
    assert_ok(checked(ebb_store_start_fetch(&store, chunk)));
    return checked(ebb_store_finish_fetch(&store, chunk));
}

static void hide_page_tables(void) {
    close(store.process.pagemap);
    store.process.pagemap = -1;
}

static void be_born_on_disk(void) {
    ebb_store_destroy(&store, block);
    assert_ok(checked(ebb_store_create(&store, 2 * CHUNK_BYTES, EBB_BORN_ON_DISK, &block)));
    chunk = &block->chunks[1];
    fill_pattern(chunk->address, CHUNK_BYTES, 1);
}

static void damage_disk_copy(void) {
    void *page = aligned_alloc(4096, 4096);
    memset(page, 0xEE, 4096);
    ebb_file_place place = ebb_queue_locate(store.queue, chunk->extent->offset + CHUNK_BYTES);
    assert_int_equal(pwrite(place.descriptor, page, 4096, (off_t)place.offset), 4096);
    free(page);
}

static void one_chunk_leaves_and_returns_to_its_address(void **state) {
    (void)state;
    evict();
    assert_int_equal(store.roles[EBB_ROLE_PARAMETER].bytes[EBB_ON_DISK], CHUNK_BYTES);
    assert_int_equal(ebb_pages_used_bytes(&store.pages), block->base.size_bytes - CHUNK_BYTES);
    assert_int_equal(ebb_store_stray_pages(&store, chunk).own_bytes, 0);
    assert_ok(fetch());
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 1));
    assert_true(ebb_chunk_is_clean(chunk));
}

static void padding_to_a_huge_page_is_not_transferred(void **state) {
    (void)state;
    const size_t size_bytes = 11 * EBB_MIB;
    assert_int_equal(ebb_store_padded_bytes(&store, 3 * EBB_MIB), 3 * EBB_MIB);
    ebb_store_destroy(&store, block);
    assert_ok(checked(ebb_store_create(&store, size_bytes, EBB_BORN_RESIDENT, &block)));
    assert_int_equal(block->base.size_bytes, 12 * EBB_MIB);
    make_movable(EBB_ROLE_GRADIENT);
    chunk = &block->chunks[block->base.piece_count - 1];
    fill_pattern(chunk->address, EBB_MIB, 1);
    evict();
    assert_ok(fetch());
    assert_true(has_pattern(chunk->address, EBB_MIB, 1));
    assert_int_equal(store.roles[EBB_ROLE_GRADIENT].written_bytes, EBB_MIB);
    assert_int_equal(store.roles[EBB_ROLE_GRADIENT].read_bytes, EBB_MIB);
}

static void a_write_before_the_release_keeps_the_chunk(void **state) {
    (void)state;
    for (int settled = 0; settled < 2; settled++) {
        assert_ok(checked(ebb_store_start_write(&store, chunk)));
        assert_ok(checked(ebb_store_finish_write(&store, chunk)));
        if (settled) {
            ebb_os_trap_clear_all();
        }
        chunk->address[12345] ^= 1;
        assert_ok(checked(ebb_store_release(&store, chunk)));
        assert_int_equal(chunk->state, EBB_RESIDENT);
        assert_true(ebb_chunk_is_dirty(chunk));
    }
}

static void a_change_that_is_undone_spoils_the_write(void **state) {
    (void)state;
    assert_ok(checked(ebb_store_start_write(&store, chunk)));
    fill_pattern(chunk->address, CHUNK_BYTES, 2);
    assert_ok(checked(ebb_store_finish_write(&store, chunk)));
    fill_pattern(chunk->address, CHUNK_BYTES, 1);
    assert_true(ebb_chunk_is_dirty(chunk));
}

static void an_activation_that_changed_under_a_hold_stays(void **state) {
    (void)state;
    ebb_store_destroy(&store, block);
    assert_ok(checked(ebb_store_create(&store, CHUNK_BYTES, EBB_BORN_RESIDENT, &block)));
    block->base.role = EBB_ROLE_ACTIVATION;
    chunk = block->chunks;
    for (int change = 0; change < 2; change++) {
        assert_ok(checked(ebb_store_start_write(&store, chunk)));
        ebb_chunk_note_held(chunk);
        ebb_chunk_note_summed(chunk);
        assert_ok(checked(ebb_store_finish_write(&store, chunk)));
        chunk->address[12345] = (char)change;
        assert_ok(checked(ebb_store_release(&store, chunk)));
        assert_int_equal(chunk->state, change ? EBB_RESIDENT : EBB_ABSENT);
        assert_ok(checked(ebb_store_fetch_now(&store, chunk, 1)));
    }
}

static void sums_hold_until_the_chunk_changes(void **state) {
    (void)state;
    assert_ok(checked(ebb_store_start_write(&store, chunk)));
    ebb_chunk_note_summed(chunk);
    assert_ok(checked(ebb_store_finish_write(&store, chunk)));
    ebb_chunk_note_held(chunk);
    assert_ok(checked(ebb_store_release(&store, chunk)));
    assert_ok(fetch());
    assert_int_equal(chunk->copy, EBB_COPY_SUMMED);
    assert_ok(checked(ebb_store_release(&store, chunk)));
    chunk->address[12345] ^= 1;
    assert_ok(fetch());
    assert_int_equal(chunk->copy, EBB_COPY_NONE);
}

static void shedding_drops_what_was_read_and_not_what_was_written(void **state) {
    (void)state;
    evict();
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 1));
    assert_true(ebb_store_matches_disk(&store, chunk));
    assert_ok(checked(ebb_store_shed(&store, chunk)));
    assert_int_equal(ebb_store_stray_pages(&store, chunk).file_bytes, 0);
    fill_pattern(chunk->address, CHUNK_BYTES, 2);
    assert_ok(checked(ebb_store_shed(&store, chunk)));
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 2));
}

static void a_write_while_absent_is_kept_whatever_the_kernel_offers(void **state) {
    (void)state;
    for (unsigned way = 0; way < 4; way++) {
        kernel_cannot_move = way & 1;
        if (way == 2) {
            hide_page_tables();
        }
        evict();
        fill_pattern(chunk->address, CHUNK_BYTES, 2 + way);
        ebb_os_memory_page_out(chunk->address, CHUNK_BYTES);
        assert_ok(fetch());
        assert_true(ebb_chunk_is_dirty(chunk));
        assert_true(has_pattern(chunk->address, CHUNK_BYTES, 2 + way));
    }
}

static void a_write_after_the_read_is_kept(void **state) {
    (void)state;
    evict();
    assert_ok(checked(ebb_store_start_fetch(&store, chunk)));
    ebb_store_dispatch(&store);
    for (int waited_ms = 0; !ebb_queue_done(store.queue, chunk->ticket); waited_ms++) {
        assert_in_range(waited_ms, 0, 60000);
        usleep(1000);
    }
    fill_pattern(chunk->address, CHUNK_BYTES, 3);
    assert_ok(checked(ebb_store_finish_fetch(&store, chunk)));
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 3));
}

static atomic_bool racing;

/* Counts in the chunk. Returns non-NULL if it ever finds there what it did not leave. */
static void *count_up(void *address) {
    volatile uint64_t *count = address;
    for (uint64_t own = *count; racing; *count = ++own) {
        if (own % 4 == 0) {
            usleep((unsigned)(own % 1500)); /* so that some writes to disk are not spoiled */
        }
        if (*count != own) {
            return address;
        }
    }
    return NULL;
}

static void *read_on(void *address) {
    while (racing) {
        if (*(volatile uint64_t *)address == 0) {
            return address;
        }
    }
    return NULL;
}

static void other_threads_lose_no_write_and_see_no_zeros(void **state) {
    (void)state;
#ifdef THREADS_CHECKED
    skip(); /* the checksum races with the writer, on purpose */
#endif
    pthread_t writer;
    pthread_t reader;
    racing = true;
    assert_int_equal(pthread_create(&writer, NULL, count_up, chunk->address), 0);
    assert_int_equal(pthread_create(&reader, NULL, read_on, chunk->address + EBB_MIB), 0);
    ebb_status status = EBB_OK;
    for (int round = 0; round < 300 && status == EBB_OK; round++) {
        status = checked(ebb_store_start_write(&store, chunk));
        status = status == EBB_OK ? checked(ebb_store_finish_write(&store, chunk)) : status;
        status = status == EBB_OK ? checked(ebb_store_release(&store, chunk)) : status;
        if (status == EBB_OK && chunk->state == EBB_ABSENT) {
            status = checked(ebb_store_shed(&store, chunk));
            status = status == EBB_OK ? fetch() : status;
        }
    }
    racing = false;
    void *lost = NULL;
    void *zeros = NULL;
    assert_int_equal(pthread_join(writer, &lost) | pthread_join(reader, &zeros), 0);
    assert_ok(status);
    assert_null(lost);
    assert_null(zeros);
}

static void damage_is_an_error_each_time_whatever_has_touched_it(void **state) {
    (void)state;
    evict();
    damage_disk_copy();
    assert_false(has_pattern(chunk->address, CHUNK_BYTES, 1));
    assert_fails(fetch(), EBB_CORRUPT, "a parameter was damaged on disk");
    chunk->address[EBB_MIB] = 1;
    assert_fails(fetch(), EBB_CORRUPT, "checksum");
    assert_fails(checked(ebb_store_close(&store, SIZE_MAX)), EBB_CORRUPT, "checksum");
    assert_true(block->stranded);
    assert_ok(ebb_store_open(&store, scratch_disk(), CHUNK_BYTES));
}

static void what_is_born_on_disk_is_checked_once_it_is_sealed(void **state) {
    (void)state;
    be_born_on_disk();
    assert_int_equal(ebb_store_stray_pages(&store, chunk).own_bytes, 0);
    assert_ok(checked(ebb_store_seal(&store, chunk)));
    assert_ok(checked(ebb_store_drop_cache(&store)));
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 1));
    damage_disk_copy();
    assert_fails(fetch(), EBB_CORRUPT, "checksum");
}

static void no_read_passes_dirty_pages_though_writing_them_failed_once(void **state) {
    (void)state;
    be_born_on_disk();
    server_is_behind = server_is_down = true;
    assert_fails(checked(ebb_store_start_fetch(&store, chunk)), EBB_IO, "cannot write out");
    server_is_down = false;
    assert_ok(fetch());
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 1));
}

static void no_write_passes_the_dirty_pages_of_a_dead_block(void **state) {
    (void)state;
    be_born_on_disk();
    server_is_behind = true;
    ebb_store_destroy(&store, block);
    assert_ok(checked(ebb_store_create(&store, 2 * CHUNK_BYTES, EBB_BORN_RESIDENT, &block)));
    chunk = &block->chunks[1];
    evict();
}

/* So a fetch needs nothing of the page cache, whatever the filesystem. */
static void a_stray_write_never_reaches_the_file(void **state) {
    (void)state;
    evict();
    fill_pattern(chunk->address, CHUNK_BYTES, 2);
    assert_ok(checked(ebb_store_drop_cache(&store)));
    void *copy = aligned_alloc(CHUNK_BYTES, CHUNK_BYTES);
    ebb_file_place place = ebb_queue_locate(store.queue, ebb_chunk_disk_offset(chunk));
    assert_int_equal(pread(place.descriptor, copy, CHUNK_BYTES, (off_t)place.offset), CHUNK_BYTES);
    assert_true(has_pattern(copy, CHUNK_BYTES, 1));
    free(copy);
}

/* Forks, and overwrites the chunk in the parent and then in the child. */
static void assert_that_a_fork_is_a_snapshot(uint64_t seed) {
    int go[2];
    assert_int_equal(pipe(go), 0);
    assert_ok(checked(ebb_store_before_fork(&store)));
    pid_t child = fork();
    if (child == 0) {
        char signal = 0;
        close(go[1]);
        ebb_store_in_forked_child(&store);
        bool kept = read(go[0], &signal, 1) == 1 && has_pattern(chunk->address, CHUNK_BYTES, seed);
        fill_pattern(chunk->address, CHUNK_BYTES, 9);
        _exit(!kept);
    }
    ebb_store_after_fork(&store);
    fill_pattern(chunk->address, CHUNK_BYTES, 8);
    int outcome = -1;
    assert_int_equal(write(go[1], "", 1), 1);
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome | close(go[0]) | close(go[1]), 0);
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 8));
}

static void a_fork_is_a_snapshot_of_what_was_born_on_disk(void **state) {
    (void)state;
    be_born_on_disk();
    assert_that_a_fork_is_a_snapshot(1);
}

static void a_stranded_chunk_takes_no_memory_until_a_fork(void **state) {
    (void)state;
    evict();
    assert_ok(checked(ebb_store_close(&store, 0)));
    fill_pattern(chunk->address, CHUNK_BYTES, 2);
    assert_ok(ebb_os_process_open(&store.process));
    assert_int_equal(ebb_store_stray_pages(&store, chunk).own_bytes, 0);
    ebb_os_process_close(&store.process);
    assert_that_a_fork_is_a_snapshot(2);
    assert_ok(ebb_store_open(&store, scratch_disk(), CHUNK_BYTES));
}

static void stranding_keeps_what_was_written(void **state) {
    (void)state;
    evict();
    fill_pattern(chunk->address, CHUNK_BYTES, 2);
    assert_ok(checked(ebb_store_close(&store, 0)));
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 2));
    assert_ok(ebb_store_open(&store, scratch_disk(), CHUNK_BYTES));
}

static void a_full_disk_leaves_the_chunk_resident(void **state) {
    (void)state;
    disk_is_full = true;
    assert_fails(checked(ebb_store_start_write(&store, chunk)), EBB_DISK_FULL, "full");
    disk_is_full = false;
    assert_int_equal(chunk->state, EBB_RESIDENT);
    evict();
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 1));
}

static void a_child_keeps_what_it_saw_until_it_ends(void **state) {
    (void)state;
    int go[2];
    assert_int_equal(pipe(go), 0);
    evict();
    assert_ok(checked(ebb_store_before_fork(&store)));
    pid_t child = fork();
    if (child == 0) {
        char signal = 0;
        close(go[1]); /* so that it ends even if the parent fails */
        ebb_store_in_forked_child(&store);
        bool kept = read(go[0], &signal, 1) == 1 && has_pattern(chunk->address, CHUNK_BYTES, 1);
        fill_pattern(chunk->address, CHUNK_BYTES, 6);
        _exit(!kept);
    }
    ebb_store_after_fork(&store);
    assert_ok(fetch());
    fill_pattern(chunk->address, CHUNK_BYTES, 5);
    evict();
    assert_int_equal(store.space.reserved_bytes, 2 * block->base.size_bytes);
    int outcome = -1;
    assert_int_equal(write(go[1], "", 1), 1);
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome, 0);
    assert_true(has_pattern(chunk->address, CHUNK_BYTES, 5));
    close(go[0]);
    close(go[1]);
}

static void unused_swap_space_goes_back_to_the_disk(void **state) {
    (void)state;
    ebb_extent *extent = NULL;
    assert_ok(ebb_space_take(&store.space, 3 * EBB_MIB, &extent));
    ebb_space_drop(&store.space, extent);
    ebb_space_tidy(&store.space);
    assert_int_equal(store.space.reserved_bytes, 3 * EBB_MIB);
    for (int step = 0; step < 10; step++) {
        ebb_space_tidy(&store.space);
    }
    assert_int_equal(store.space.reserved_bytes, 0);
}

#define STORE_TEST(test) cmocka_unit_test_setup_teardown(test, open_with_a_parameter, close_store)

int main(void) {
    const struct CMUnitTest tests[] = {
        STORE_TEST(one_chunk_leaves_and_returns_to_its_address),
        STORE_TEST(padding_to_a_huge_page_is_not_transferred),
        STORE_TEST(a_write_before_the_release_keeps_the_chunk),
        STORE_TEST(a_change_that_is_undone_spoils_the_write),
        STORE_TEST(an_activation_that_changed_under_a_hold_stays),
        STORE_TEST(sums_hold_until_the_chunk_changes),
        STORE_TEST(shedding_drops_what_was_read_and_not_what_was_written),
        STORE_TEST(a_write_while_absent_is_kept_whatever_the_kernel_offers),
        STORE_TEST(a_write_after_the_read_is_kept),
        STORE_TEST(other_threads_lose_no_write_and_see_no_zeros),
        STORE_TEST(damage_is_an_error_each_time_whatever_has_touched_it),
        STORE_TEST(what_is_born_on_disk_is_checked_once_it_is_sealed),
        STORE_TEST(no_read_passes_dirty_pages_though_writing_them_failed_once),
        STORE_TEST(no_write_passes_the_dirty_pages_of_a_dead_block),
        STORE_TEST(a_stray_write_never_reaches_the_file),
        STORE_TEST(a_fork_is_a_snapshot_of_what_was_born_on_disk),
        STORE_TEST(a_stranded_chunk_takes_no_memory_until_a_fork),
        STORE_TEST(stranding_keeps_what_was_written),
        STORE_TEST(a_full_disk_leaves_the_chunk_resident),
        STORE_TEST(a_child_keeps_what_it_saw_until_it_ends),
        STORE_TEST(unused_swap_space_goes_back_to_the_disk)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
