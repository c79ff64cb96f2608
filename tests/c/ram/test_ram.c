/* RAM and its scheduler under a job: its numbers, its budget and its plan. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/interrupt.h"
#include "job.h"
#include "os/source.h"
#include "scratch.h"
#include "testing.h"

enum {
    WEIGHTS = 600 * 1024, /* a chunk and a tail */
    STEPS = 4
};
#define TIGHT_BYTES (20 * EBB_MIB)

static job current;
static bool kernel_cannot_move;
static volatile float *restless;
static uint64_t free_disk_bytes = 100 * EBB_GIB;

bool __real_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source);
bool __wrap_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source) {
    return !kernel_cannot_move && __real_ebb_os_memory_move(from, to, size_bytes, keep_source);
}

/* As another thread might, during each write to disk. */
ebb_status __real_ebb_os_trap_set(ebb_trap *trap, void *address, size_t size_bytes);
ebb_status __wrap_ebb_os_trap_set(ebb_trap *trap, void *address, size_t size_bytes) {
    ebb_status status = __real_ebb_os_trap_set(trap, address, size_bytes);
    if (address == restless) {
        *restless += 1;
    }
    return status;
}

uint64_t __wrap_ebb_queue_free_bytes(const ebb_queue *queue) {
    (void)queue;
    return ebb_excess(free_disk_bytes, current.ram->store.space.reserved_bytes);
}

static size_t shed_bytes;

void __real_ebb_os_source_shed(ebb_source *source, size_t copied_bytes);
void __wrap_ebb_os_source_shed(ebb_source *source, size_t copied_bytes) {
    shed_bytes = copied_bytes;
    __real_ebb_os_source_shed(source, copied_bytes);
}

static void open_job(size_t budget_bytes, uint64_t shape_seed) {
    current = (job){.options = {.budget_bytes = budget_bytes, .disk = scratch_disk()},
                    .layer_count = JOB_MOST_LAYERS,
                    .activation_bytes = (shape_seed ? 5 : 3) * EBB_MIB,
                    .shape_seed = shape_seed};
    for (size_t index = 0; index < JOB_MOST_LAYERS; index++) {
        current.weight_counts[index] = WEIGHTS;
    }
    assert_ok(job_open(&current));
}

static uint32_t close_and_digest(void) {
    assert_ok(ebb_ram_close(current.ram));
    uint32_t digest = job_digest(&current);
    job_destroy(&current);
    return digest;
}

typedef struct outcome {
    uint32_t digest;
    ebb_status last_step;
    ebb_report before_last_step;
    ebb_report report;
} outcome;

static outcome train(size_t budget_bytes, uint64_t shape_seed) {
    outcome result = {0};
    open_job(budget_bytes, shape_seed);
    for (int step = 0; step < STEPS; step++) {
        ebb_sched_report(&current.ram->sched, &result.before_last_step);
        result.last_step = job_step(&current);
    }
    ebb_sched_report(&current.ram->sched, &result.report);
    result.digest = close_and_digest();
    return result;
}

static uint32_t resident_digest;

static int train_resident(void **state) {
    (void)state;
    outcome resident = train(EBB_GIB, 0);
    resident_digest = resident.digest;
    assert_int_equal(resident.report.swap_bytes, 0);
    assert_true(resident.report.peak_bytes > 3 * TIGHT_BYTES);
    return 0;
}

static void assert_same_within(outcome paged, size_t budget_bytes) {
    assert_ok(paged.last_step);
    assert_int_equal(paged.digest, resident_digest);
    assert_in_range(paged.report.peak_bytes, 1, budget_bytes);
}

static void every_role_moves_and_the_plan_prevents_misses(void **state) {
    (void)state;
    outcome paged = train(TIGHT_BYTES, 0);
    assert_same_within(paged, TIGHT_BYTES);
    assert_true(paged.report.planned);
    uint64_t read_bytes = 0;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        assert_true(paged.report.roles[role].read_bytes > 0);
        read_bytes +=
            paged.report.roles[role].read_bytes - paged.before_last_step.roles[role].read_bytes;
    }
    assert_true(paged.report.missed_bytes - paged.before_last_step.missed_bytes < read_bytes / 4);
}

enum {
    ROW_BYTES = 1000 /* rows straddle chunks */
};

static ebb_status number_rows(const ebb_slice *slice) {
    size_t *slice_count = *(size_t *const *)slice->context;
    ++*slice_count;
    for (size_t row = 0; row < slice->count; row++) {
        memset((char *)slice->at[0] + row * ROW_BYTES, (char)(slice->first + row), ROW_BYTES);
    }
    return EBB_OK;
}

static ebb_status count_wrong_rows(const ebb_slice *slice) {
    size_t *wrong_count = *(size_t *const *)slice->context;
    const char *bytes = slice->at[0];
    for (size_t i = 0; i < 8 * EBB_MIB; i++) {
        *wrong_count += bytes[i] != (char)(i / ROW_BYTES);
    }
    return EBB_OK;
}

static size_t run_task(ebb_kernel *kernel, void *storage, size_t group_bytes, size_t group_count) {
    size_t result = 0;
    size_t *context = &result;
    ebb_task task = {.group_count = group_count,
                     .operands = {{storage, 0, group_bytes, true, 0}},
                     .apply = kernel,
                     .context = (void *)&context,
                     .context_bytes = sizeof context};
    ebb_job *announced = NULL;
    assert_ok(ebb_sched_announce(&current.ram->sched, &task, &announced));
    assert_ok(ebb_sched_run(&current.ram->sched, NULL, announced));
    ebb_sched_notify(&current.ram->sched, EBB_DROP_JOB, announced);
    return result;
}

static void any_task_is_paged_and_cut_only_between_its_groups(void **state) {
    (void)state;
    const size_t row_count = 3 * TIGHT_BYTES / ROW_BYTES;
    void *rows = NULL;
    open_job(TIGHT_BYTES, 0);
    assert_ok(ebb_ram_make(current.ram, row_count * ROW_BYTES, NULL,
                           &(ebb_identity){EBB_ROLE_OPTIMIZER, 1 << 20}, &rows));
    assert_ok(ebb_sched_begin(&current.ram->sched, NULL, EBB_UPDATING, true));
    assert_true(run_task(number_rows, rows, ROW_BYTES, row_count) > 3);
    assert_int_equal(run_task(count_wrong_rows, rows, 8 * EBB_MIB, 1), 0);
    ebb_report report;
    ebb_sched_report(&current.ram->sched, &report);
    assert_in_range(report.peak_bytes, 1, TIGHT_BYTES);
    assert_true(report.roles[EBB_ROLE_OPTIMIZER].read_bytes > 0);
    assert_true(ebb_ram_free(current.ram, rows));
    (void)close_and_digest();
}

static void random_shapes_and_budgets_change_nothing(void **state) {
    (void)state;
    uint64_t seed = 7;
    for (int round = 0; round < 5; round++) {
        size_t budget_bytes = (12 + random_below(&seed, 60)) * EBB_MIB;
        assert_same_within(train(budget_bytes, seed), budget_bytes);
    }
}

static void it_works_where_pages_cannot_be_moved(void **state) {
    (void)state;
    kernel_cannot_move = true;
    assert_same_within(train(TIGHT_BYTES, 0), TIGHT_BYTES);
    kernel_cannot_move = false;
}

static void an_impossible_budget_names_one_that_works(void **state) {
    (void)state;
    outcome refused = train(4 * EBB_MIB, 0);
    assert_fails(refused.last_step, EBB_OVER_BUDGET, "memory=\"9MiB\"");
    assert_false(refused.report.planned);
    assert_same_within(train(9 * EBB_MIB, 0), 9 * EBB_MIB);
}

/* Nothing has been refused yet: the plan sees that state and activations will not fit together. */
static void too_little_disk_for_the_next_step_is_named_after_the_first(void **state) {
    (void)state;
    open_job(TIGHT_BYTES, 0);
    assert_ok(job_forward(&current));
    assert_ok(job_backward(&current));
    free_disk_bytes = 0;
    assert_fails(ebb_sched_end_step(&current.ram->sched, NULL), EBB_DISK_FULL,
                 "needs up to about 99 MiB");
    free_disk_bytes = 100 * EBB_GIB;
    (void)close_and_digest();
}

static void room_can_be_given_back_inside_the_model(void **state) {
    (void)state;
    open_job(TIGHT_BYTES, 0);
    assert_ok(job_forward(&current));
    assert_true(current.ram->store.pages.held_bytes > 8 * EBB_MIB);
    assert_ok(ebb_ram_vacate(current.ram, TIGHT_BYTES - 8 * EBB_MIB));
    assert_in_range(current.ram->store.pages.held_bytes, 1, 8 * EBB_MIB);
    assert_ok(ebb_ram_vacate(current.ram, EBB_GIB));
    assert_int_equal(current.ram->store.pages.held_bytes, 0);
    assert_ok(job_backward(&current));
    (void)close_and_digest();
}

static void a_chunk_that_never_stops_changing_stays_and_the_others_leave(void **state) {
    (void)state;
    open_job(TIGHT_BYTES, 0);
    assert_ok(job_forward(&current));
    restless = current.layers[JOB_MOST_LAYERS - 1].state[0];
    *restless += 1;
    assert_ok(ebb_ram_vacate(current.ram, EBB_GIB));
    restless = NULL;
    assert_int_equal(current.ram->store.pages.held_bytes, 2 * EBB_MIB);
    (void)close_and_digest();
}

static void a_copy_sheds_the_pages_of_a_mapped_file_but_not_what_was_written_there(void **state) {
    (void)state;
    const size_t size_bytes = 3 * EBB_MIB;
    int file = memfd_create("weights", 0);
    assert_int_equal(ftruncate(file, (off_t)size_bytes), 0);
    char *shared = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *source = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    memset(shared, 1, size_bytes);
    source[EBB_MIB] = 2;

    open_job(TIGHT_BYTES, 0);
    const ebb_process *process = &current.ram->store.process;
    void *copy = NULL;
    assert_ok(ebb_ram_make(current.ram, size_bytes, source, NULL, &copy));
    ebb_presence left;
    assert_false(ebb_os_process_presence(process, source, EBB_MIB, &left) && left.file_bytes > 0);
    assert_int_equal(source[EBB_MIB], 2);
    assert_memory_equal(copy, source, size_bytes);
    assert_true(ebb_ram_free(current.ram, copy));
    (void)close_and_digest();
    assert_int_equal(munmap(shared, size_bytes) | munmap(source, size_bytes) | close(file), 0);
}

static size_t bytes_shed_by_a_copy(const void *source, size_t size_bytes) {
    void *copy = NULL;
    shed_bytes = 0;
    assert_ok(ebb_ram_make(current.ram, size_bytes, source, NULL, &copy));
    assert_true(ebb_ram_free(current.ram, copy));
    return shed_bytes;
}

static void without_page_tables_a_copy_sheds_any_source_but_a_block(void **state) {
    (void)state;
    static char outside[EBB_MIB];
    open_job(TIGHT_BYTES, 0);
    close(current.ram->store.process.pagemap);
    current.ram->store.process.pagemap = -1;
    assert_int_equal(bytes_shed_by_a_copy(outside, EBB_MIB), EBB_MIB);
    assert_int_equal(bytes_shed_by_a_copy(current.layers[0].state[0] + 1000, EBB_MIB), 0);
    (void)close_and_digest();
}

static bool close_and_stop(void) {
    assert_ok(ebb_ram_close(current.ram));
    return true;
}

/* As a handler of SIGTERM might. */
static void a_stopped_hold_fails_though_its_stopper_has_brought_all_back(void **state) {
    (void)state;
    open_job(TIGHT_BYTES, 0);
    assert_ok(job_forward(&current));
    assert_ok(ebb_ram_vacate(current.ram, EBB_GIB));
    ebb_range weights = {current.layers[0].state[0], 0, WEIGHTS * sizeof(float)};
    ebb_hold *hold = NULL;
    ebb_watch outer = ebb_watch_exchange((ebb_watch){.should_stop = close_and_stop});
    ebb_status status = ebb_sched_hold(&current.ram->sched, NULL, 0, &weights, 1, false, &hold);
    (void)ebb_watch_exchange(outer);
    assert_fails(status, EBB_BUSY, "interrupted");
    assert_null(hold);
    (void)close_and_digest();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_role_moves_and_the_plan_prevents_misses),
        cmocka_unit_test(any_task_is_paged_and_cut_only_between_its_groups),
        cmocka_unit_test(random_shapes_and_budgets_change_nothing),
        cmocka_unit_test(it_works_where_pages_cannot_be_moved),
        cmocka_unit_test(room_can_be_given_back_inside_the_model),
        cmocka_unit_test(a_chunk_that_never_stops_changing_stays_and_the_others_leave),
        cmocka_unit_test(a_copy_sheds_the_pages_of_a_mapped_file_but_not_what_was_written_there),
        cmocka_unit_test(without_page_tables_a_copy_sheds_any_source_but_a_block),
        cmocka_unit_test(a_stopped_hold_fails_though_its_stopper_has_brought_all_back),
        cmocka_unit_test(too_little_disk_for_the_next_step_is_named_after_the_first),
        cmocka_unit_test(an_impossible_budget_names_one_that_works)};
    return cmocka_run_group_tests(tests, train_resident, NULL);
}
