/* Two thousand steps of changing shapes, while another thread allocates as a data loader would. */
#include <malloc.h>
#include <stdatomic.h>

#include "io/rig.h"
#include "os/text_file.h"
#include "os/thread.h"
#include "ram/scratch.h"
#include "small_job.h"

enum {
    STEPS = 2000,
    SETTLED_STEPS = 400
};

typedef enum gauge {
    HEAP_BYTES,
    MAPPINGS,
    DESCRIPTORS,
    SWAP_BYTES,
    SWAP_FILE_BYTES,
    GAUGE_COUNT
} gauge;

static atomic_bool loading;
static atomic_long spoiled_batches;

static void *load_batches(void *ram) {
    for (uint64_t seed = 1; loading;) {
        size_t size_bytes = EBB_SMALLEST_BLOCK_BYTES + random_below(&seed, 8 * EBB_KIB);
        void *batch = ebb_ram_allocate(ram, size_bytes);
        ebb_report report;
        if (batch) {
            fill_pattern(batch, size_bytes, seed);
            ebb_os_thread_nap();
            ebb_sched_report(ebb_ram_sched(ram), &report);
            spoiled_batches += !has_pattern(batch, size_bytes, seed);
            (void)ebb_ram_free(ram, batch);
        }
    }
    return NULL;
}

static size_t count_mappings(void) {
    char *maps = ebb_os_text_read("/proc/self", "maps");
    size_t count = 0;
    for (const char *at = maps; at && *at; at++) {
        count += *at == '\n';
    }
    free(maps);
    return count;
}

static void raise_peaks(ebb_ram *ram, size_t *peaks) {
    size_t now[GAUGE_COUNT] = {
        [HEAP_BYTES] = mallinfo2().uordblks, [DESCRIPTORS] = open_descriptor_count()};
    ebb_sched_lock(&ram->sched);
    now[MAPPINGS] = count_mappings();
    now[SWAP_BYTES] = ram->store.space.reserved_bytes;
    now[SWAP_FILE_BYTES] = ram->store.space.end_offset;
    (void)ebb_sched_unlock(&ram->sched, EBB_OK);
    for (gauge i = 0; i < GAUGE_COUNT; i++) {
        peaks[i] = ebb_max(peaks[i], now[i]);
    }
}

static void nothing_grows(void **state) {
    (void)state;
    uint32_t right_digest = small_job_digest(STEPS);
    job self = small_job(quick_folder(), EBB_ENGINE_AUTO);
    self.options.budget_bytes += 64 * EBB_KIB;
    self.shape_seed = 1;
    assert_ok(job_open(&self));
    pthread_t loader;
    loading = true;
    assert_int_equal(ebb_os_thread_start(&loader, "loader", load_batches, self.ram), 0);

    size_t early[GAUGE_COUNT] = {0};
    size_t late[GAUGE_COUNT] = {0};
    while (self.steps < STEPS) {
        assert_ok(job_step(&self));
        if (self.steps % 4 == 0) {
            raise_peaks(self.ram, self.steps <= SETTLED_STEPS ? early : late);
        }
    }
    loading = false;
    pthread_join(loader, NULL);

    /* A rare shape may set a new peak. A leak in each step would make it five times as high. */
    const size_t slack[GAUGE_COUNT] = {[HEAP_BYTES] = 16 * EBB_KIB,
                                       [MAPPINGS] = 20,
                                       [SWAP_BYTES] = early[SWAP_BYTES] / 2,
                                       [SWAP_FILE_BYTES] = early[SWAP_FILE_BYTES] / 2};
    for (gauge i = 0; i < GAUGE_COUNT; i++) {
        print_message("gauge %d: %zu, then %zu\n", i, early[i], late[i]);
        assert_in_range(late[i], 0, early[i] + slack[i]);
    }
    assert_true(early[SWAP_BYTES] > 0);
    assert_int_equal(spoiled_batches, 0);
    assert_ok(ebb_ram_close(self.ram));
    assert_int_equal(job_digest(&self), right_digest);
    job_destroy(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(nothing_grows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
