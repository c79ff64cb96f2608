/* Takes out each of the memory's event waits in turn, and shows that a scene then goes wrong. The
 * lazy stand-in runs nothing until it must, and no scene uses the disk, so there is no luck in it.
 */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

#include "memory/device/waits.h"
#include "training.h"

enum {
    COUNT = 10000
};

static ebb_wait left_out = EBB_WAIT_COUNT;
static uint64_t waits[EBB_WAIT_COUNT];

ebb_status __real_ebb_stream_waits(ebb_driver *device, ebb_wait reason, ebb_device_stream stream,
                                   ebb_device_event event);
ebb_status __wrap_ebb_stream_waits(ebb_driver *device, ebb_wait reason, ebb_device_stream stream,
                                   ebb_device_event event) {
    waits[reason]++;
    return reason == left_out ? EBB_OK : __real_ebb_stream_waits(device, reason, stream, event);
}

ebb_status __real_ebb_host_waits(ebb_driver *device, ebb_wait reason, ebb_device_event event);
ebb_status __wrap_ebb_host_waits(ebb_driver *device, ebb_wait reason, ebb_device_event event) {
    waits[reason]++;
    return reason == left_out ? EBB_OK : __real_ebb_host_waits(device, reason, event);
}

/* A scene leaves what it has computed in `results`. */
typedef void scene(rig *self, uint32_t *results);

static tensor *weight(rig *self, ebb_role role) {
    tensor *made = rig_tensor(self, COUNT, EBB_F32, role);
    (void)rig_adopt(self, made, role, 1);
    return made;
}

static void use(rig *self, tensor *subject, uint32_t *checksum) {
    ebb_hold *hold = NULL;
    if (ATTEMPT(self,
                hold_blocks(self->sched, self->stream, 1, &subject->block, 1, false, &hold))) {
        launch_checksum(self->stream, subject->view, checksum);
    }
    ebb_sched_notify(self->sched, EBB_END_HOLD, hold);
}

static void go_and_come_back(rig *self, uint32_t *results) {
    tensor *subject = weight(self, EBB_ROLE_PARAMETER);
    (void)DO(self, make_room, self->stream, SIZE_MAX);
    use(self, subject, results);
}

static void read_what_is_being_computed(rig *self, uint32_t *results) {
    tensor *subject = weight(self, EBB_ROLE_PARAMETER);
    *results = rig_read_checksum(self, subject->block, tensor_bytes(subject));
}

static void overwrite_between_two_uses(rig *self, uint32_t *results) {
    static const float zeros[COUNT];
    tensor *subject = weight(self, EBB_ROLE_PARAMETER);
    (void)DO(self, make_room, self->stream, SIZE_MAX);
    (void)SCHEDULE(self, begin, self->stream, EBB_FORWARD, false);
    use(self, subject, &results[0]);
    (void)DO(self, transfer, self->stream, subject->block, 0, sizeof zeros, (void *)zeros, true);
    use(self, subject, &results[1]);
}

static void use_on_another_stream_and_free(rig *self, uint32_t *results) {
    tensor *subject = weight(self, EBB_ROLE_PARAMETER);
    self->stream = self->allocators[1].stream;
    use(self, subject, results);
    rig_let_go(self, subject);
}

static void read_state_that_is_updated_in_place(rig *self, uint32_t *results) {
    ebb_adamw_task task = {.options = {sizeof task.options, 0.01, 0.9, 0.99, 1e-8, 0, 1, 1, 0},
                           .count = COUNT,
                           .arrays = {{weight(self, EBB_ROLE_PARAMETER)->block},
                                      {weight(self, EBB_ROLE_GRADIENT)->block}}};
    ebb_job *update = NULL;
    ebb_block *state[2] = {0};
    self->policy.state_mode = EBB_STATE_VIRTUAL;
    (void)SCHEDULE(self, set_policy, self->policy);
    for (size_t i = 0; i < 2; i++) {
        (void)DO(self, make_state, COUNT * sizeof(float), true, &state[i]);
        task.arrays[EBB_ARRAY_EXP_AVG + i].storage = state[i];
    }
    (void)(ATTEMPT(self, announce(self, task, &update)) &&
           SCHEDULE(self, run, self->stream, update));
    *results = rig_read_checksum(self, state[0], COUNT * sizeof(float));
}

static void plan_a_step(rig *self, uint32_t *results) {
    training run;
    training_start(&run, self,
                   (recipe){.layers = 4, .width = 9000, .tokens = 7001, .micro_batches = 1});
    training_step(&run);
    training_step(&run);
    assert_ok(rig_wait_for(self, self->stream));
    *results = run.outcome.losses[1];
}

static scene *const SCENES[EBB_WAIT_COUNT] = {
    [EBB_WAIT_TO_EVICT] = go_and_come_back,
    [EBB_WAIT_TO_READ] = read_what_is_being_computed,
    [EBB_WAIT_TO_FETCH] = go_and_come_back,
    [EBB_WAIT_TO_OVERWRITE] = overwrite_between_two_uses,
    [EBB_WAIT_FOR_FETCH] = go_and_come_back,
    [EBB_WAIT_FOR_NEW_BYTES] = overwrite_between_two_uses,
    [EBB_WAIT_FOR_LAST_USER] = use_on_another_stream_and_free,
    [EBB_WAIT_TO_GIVE_BACK] = use_on_another_stream_and_free,
    [EBB_WAIT_FOR_DOWNLOAD] = go_and_come_back,
    [EBB_WAIT_FOR_UPLOAD] = overwrite_between_two_uses,
    [EBB_WAIT_FOR_MAPPED] = read_state_that_is_updated_in_place,
    [EBB_WAIT_FOR_POINT] = plan_a_step};

/* False if the stand-in or the memory found fault. Teardown has no part in the verdict. */
static bool play(scene *chosen, standin_schedule schedule, uint32_t *results) {
    rig *self =
        rig_start((rig_options){.standin = {.schedule = schedule}, .device_bytes = EBB_MIB / 2});
    memset(waits, 0, sizeof waits);
    chosen(self, results);
    for (size_t i = 0; i < 2; i++) {
        assert_ok(rig_wait_for(self, self->allocators[i].stream));
    }
    bool is_well = rig_is_well(self) && !standin_violation();
    uint64_t made = 0;
    for (ebb_wait reason = 0; reason < EBB_WAIT_COUNT; reason++) {
        made += reason == left_out ? 0 : waits[reason];
    }
    assert_int_equal(standin_calls(named("cuStreamWaitEvent")) +
                         standin_calls(named("cuEventSynchronize")),
                     made);
    assert_int_equal(rig_report(self).swap_bytes, 0);
    (void)rig_stop(self);
    rig_destroy(self);
    return is_well;
}

static void no_wait_can_be_left_out(void **state) {
    (void)state;
    for (ebb_wait reason = 0; reason < EBB_WAIT_COUNT; reason++) {
        uint32_t results[3][2] = {{0}};
        if (!SCENES[reason]) {
            fail_msg("wait %d has no scene", (int)reason);
            return;
        }
        left_out = EBB_WAIT_COUNT;
        assert_true(play(SCENES[reason], STANDIN_EAGER, results[0]));
        assert_true(play(SCENES[reason], STANDIN_LAZY, results[1]));
        assert_memory_equal(results[0], results[1], sizeof *results);
        assert_true(waits[reason] > 0);
#ifndef THREADS_CHECKED /* which would rightly stop at the race */
        left_out = reason;
        if (play(SCENES[reason], STANDIN_LAZY, results[2]) &&
            memcmp(results[0], results[2], sizeof *results) == 0) {
            fail_msg("nothing went wrong without wait %d", (int)reason);
        }
#endif
    }
}

static void note_reasons(const char *line, char (*seen)[64], size_t *count) {
    for (const char *at = line; (at = strstr(at, "EBB_WAIT_")); at++) {
        int length = (int)strspn(at, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");
        assert_in_range(*count, 0, EBB_WAIT_COUNT - 1);
        (void)snprintf(seen[*count], sizeof *seen, "%.*s", length, at);
        for (size_t i = 0; i < *count; i++) {
            assert_string_not_equal(seen[i], seen[*count]);
        }
        ++*count;
    }
}

/* Otherwise a wait could hide behind another's reason, or have none. */
static void each_reason_stands_at_one_place_and_nothing_else_waits(void **state) {
    (void)state;
    char seen[EBB_WAIT_COUNT][64];
    size_t count = 0;
    DIR *folder = opendir(DEVICE_SOURCES);
    assert_non_null(folder);
    for (const struct dirent *entry = NULL; (entry = readdir(folder));) {
        char line[4096];
        (void)snprintf(line, sizeof line, "%s/%s", DEVICE_SOURCES, entry->d_name);
        bool is_exempt = entry->d_name[0] == '.' || strncmp(entry->d_name, "waits.", 6) == 0;
        FILE *file = is_exempt ? NULL : fopen(line, "r");
        assert_true(file || is_exempt);
        while (file && fgets(line, sizeof line, file)) {
            assert_false(strstr(line, "stream_wait_event") || strstr(line, "event_synchronize"));
            note_reasons(line, seen, &count);
        }
        (void)(file && fclose(file));
    }
    closedir(folder);
    assert_int_equal(count, EBB_WAIT_COUNT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_wait_can_be_left_out),
        cmocka_unit_test(each_reason_stands_at_one_place_and_nothing_else_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
