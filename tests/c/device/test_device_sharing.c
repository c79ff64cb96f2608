/* Pinned memory within the host's budget. The process's size is simulated, since a
 * sanitizer's own memory would drown it: it is the two pools, and as much else as a test says. */
#include <stdlib.h>

#include "memory/ram/internal.h"
#include "ram/scratch.h"
#include "training.h"

#define OTHER_BYTES (100 * EBB_MIB)

static const recipe CHOSEN = {.layers = 8, .width = 9000, .tokens = 7001, .micro_batches = 1};

static ebb_ram *host_ram;
static size_t other_bytes;
static size_t process_peak_bytes;

static size_t process_bytes(void) {
    return other_bytes + host_ram->store.pages.held_bytes + host.mapped_bytes;
}

ebb_status __wrap_ebb_os_process_usage(const ebb_process *process, ebb_usage *usage) {
    (void)process;
    *usage = (ebb_usage){.resident_bytes = process_bytes()};
    return EBB_OK;
}

size_t __wrap_ebb_os_process_lag_bytes(const ebb_process *process) {
    (void)process;
    return 0;
}

static void watch_process(rig *device) {
    (void)device;
    process_peak_bytes = ebb_max(process_peak_bytes, process_bytes());
}

static void start_both(training *run, size_t budget_bytes) {
    other_bytes = OTHER_BYTES;
    process_peak_bytes = 0;
    assert_ok(ebb_ram_create(&host_ram));
    assert_ok(ebb_ram_open(
        host_ram, &(ebb_ram_options){.budget_bytes = budget_bytes, .disk = scratch_disk()}));
    rig *device = rig_start((rig_options){
        .standin = {.schedule = STANDIN_LAZY}, .device_bytes = EBB_MIB / 2, .host = host_ram});
    device->in_callback = watch_process;
    training_start(run, device, CHOSEN);
}

static void finish_both(training *run) {
    rig_finish(run->rig);
    assert_ok(ebb_ram_close(host_ram));
    ebb_ram_destroy(host_ram);
}

static void the_pool_takes_what_is_left_and_shrinks_when_the_rest_grows(void **state) {
    (void)state;
    size_t peak_bytes = 0;
    outcome expected = train_resident(CHOSEN, 4, &peak_bytes);
    size_t budget_bytes = OTHER_BYTES + EBB_MIB;
    training run;
    start_both(&run, budget_bytes);
    training_step(&run);
    training_step(&run);
    assert_in_range(process_peak_bytes, budget_bytes - EBB_MIB / 8, budget_bytes);
    other_bytes += EBB_MIB / 2;
    (void)SCHEDULE(run.rig, begin, NULL, EBB_FORWARD, false);
    process_peak_bytes = 0;
    training_step(&run);
    training_step(&run);
    training_finish(&run);
    assert_in_range(process_peak_bytes, budget_bytes - EBB_MIB / 8, budget_bytes);
    finish_both(&run);
    assert_true(is_same_outcome(&run.outcome, &expected));
}

static void the_hosts_idle_pages_and_tensors_make_way(void **state) {
    (void)state;
    size_t budget_bytes = OTHER_BYTES + EBB_MIB;
    size_t tensor_bytes = 128 * EBB_KIB;
    void *tensors[7];
    training run;
    start_both(&run, budget_bytes);
    for (size_t i = 0; i < 7; i++) {
        tensors[i] = ebb_ram_allocate(host_ram, tensor_bytes);
        assert_true(
            ebb_ram_declare(host_ram, tensors[i], (ebb_identity){EBB_ROLE_PARAMETER, i + 1}));
        fill_pattern(tensors[i], tensor_bytes, i);
    }
    assert_true(ebb_ram_free(host_ram, tensors[6]));
    training_step(&run);
    training_step(&run);
    assert_in_range(process_peak_bytes, 1, budget_bytes);
    assert_true(host.mapped_bytes > EBB_MIB / 2);
    for (size_t i = 0; i < 6; i++) {
        assert_true(has_pattern(tensors[i], tensor_bytes, i));
        assert_true(ebb_ram_free(host_ram, tensors[i]));
    }
    finish_both(&run);
}

static void a_budget_with_no_room_for_buffers_names_one_that_has(void **state) {
    (void)state;
    training run;
    start_both(&run, OTHER_BYTES - 10 * EBB_MIB);
    training_step(&run);
    assert_fails(ebb_error_raise(&run.rig->error), EBB_OVER_BUDGET, "Use memory=\"");
    size_t budget_bytes = strtoul(strchr(ebb_last_error(), '"') + 1, NULL, 10) * EBB_MIB;
    finish_both(&run);
    start_both(&run, budget_bytes);
    training_step(&run);
    assert_in_range(process_peak_bytes, OTHER_BYTES, budget_bytes);
    finish_both(&run);
}

static void what_the_process_takes_during_a_step_counts(void **state) {
    (void)state;
    size_t budget_bytes = OTHER_BYTES + EBB_MIB;
    training run;
    start_both(&run, budget_bytes);
    other_bytes += 50 * EBB_MIB;
    assert_true(SCHEDULE(run.rig, begin, NULL, EBB_FORWARD, false));
    other_bytes = OTHER_BYTES;
    assert_fails(ebb_sched_end_step(run.rig->sched, NULL), EBB_OVER_BUDGET, "could not move");
    assert_true(host_ram->budget.need_peak_bytes >= OTHER_BYTES + 50 * EBB_MIB);
    training_step(&run);
    finish_both(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_pool_takes_what_is_left_and_shrinks_when_the_rest_grows),
        cmocka_unit_test(the_hosts_idle_pages_and_tensors_make_way),
        cmocka_unit_test(a_budget_with_no_room_for_buffers_names_one_that_has),
        cmocka_unit_test(what_the_process_takes_during_a_step_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
