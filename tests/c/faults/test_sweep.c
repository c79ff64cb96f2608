/* Fails the Nth call of each kind, once and then persistently, for every N and on both engines.
 *
 * A run opens a session, builds a model, takes a step with no plan, saves, loads, takes a step with
 * a plan, and closes. It repeats what fails, and after damage starts over in the same session.
 * Every failure must name its cause, and the run must end with the right bits and nothing left
 * behind. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/interrupt.h"
#include "inject.h"
#include "io/rig.h"
#include "small_job.h"

enum {
    STEPS = 2,
    FAILURES_UNTIL_HEALED = 3,
    MOST_FAILURES = 12
};

/* Every so many values of N are tried. `test_sweep 1` takes them all in any build. */
static long stride = DEFAULT_STRIDE;

static const struct {
    const char *name;
    const char *words; /* in the message of each failure; NULL if it must cause none */
    long least_calls;  /* in a run */
} faults[FAULT_KIND_COUNT] = {[FAULT_ALLOCATION] = {"allocation", "memory", 100},
                              [FAULT_MAPPING] = {"mapping", "cannot map", 100},
                              [FAULT_EIO] = {"EIO", "Input/output error", 60},
                              [FAULT_ENOSPC] = {"ENOSPC", "No space left", 60},
                              [FAULT_EINTR] = {"EINTR", "Interrupted system call", 40},
                              [FAULT_SHORT] = {"short transfer", NULL, 40},
                              [FAULT_FLIP] = {"flipped bit", "checksum", 40},
                              [FAULT_INTERRUPT] = {"interrupt", "was interrupted", 30}};

static struct {
    fault_kind kind;
    bool persistent;
    long nth;
    int failures;
} run;

static uint32_t right_digest;
static char checkpoint[64];

static void require(bool holds, const char *what) {
    if (!holds) {
        inject_heal();
        fail_msg("%s, with %s %ld%s; last error: %s", what, faults[run.kind].name, run.nth,
                 run.persistent ? " and on" : "", ebb_last_error());
    }
}

static void watch_for_interrupts(void) {
    (void)ebb_watch_exchange((ebb_watch){.should_stop = inject_should_stop});
}

static void note_failure(void) {
    const char *words = faults[run.kind].words;
    require(inject_has_struck(), "a failure without a fault");
    require(words && strstr(ebb_last_error(), words), "a failure that does not name its cause");
    require(run.persistent || run.kind != FAULT_EINTR, "a failure that should have been retried");
    require(++run.failures < MOST_FAILURES, "failures without end");
    if (run.failures >= FAILURES_UNTIL_HEALED) {
        inject_heal();
    }
    watch_for_interrupts();
}

static bool tries_again(ebb_status failure) {
    if (failure != EBB_CORRUPT) {
        note_failure();
    }
    return failure != EBB_CORRUPT;
}

static ebb_status train(job *self) {
    EBB_TRY(job_step(self));
    EBB_TRY(job_save(self, checkpoint));
    EBB_TRY(job_load(self, checkpoint));
    require(self->ram->sched.progress.exists || inject_has_struck(), "no plan");
    return job_step(self);
}

static void train_to_the_end(job *self) {
    for (ebb_status status = train(self); status != EBB_OK;) {
        note_failure();
        inject_heal();
        status = job_reset(self);
        status = status == EBB_OK ? train(self) : status;
    }
}

/* A close cannot be repeated. What it could not read is marked, and the rest is right. */
static void close_and_check(job *self) {
    ebb_status status = ebb_ram_close(self->ram);
    if (status != EBB_OK) {
        note_failure();
    }
    inject_heal();
    if (job_is_damaged(self)) {
        require(status != EBB_OK, "damage that was not reported");
        require(run.persistent || run.kind == FAULT_FLIP, "a passing fault that lost data");
    } else {
        require(job_digest(self) == right_digest, "wrong numbers");
    }
}

static void run_once(job self) {
    size_t descriptors = open_descriptor_count();
    int64_t mapped_bytes = inject_mapped_bytes();
    size_t heap_blocks = inject_heap_block_count();
    self.tries_again = tries_again;
    run.failures = 0;
    watch_for_interrupts();
    inject_arm(run.kind, run.nth, run.persistent);
    require(job_open(&self) == EBB_OK, "no session");
    train_to_the_end(&self);
    close_and_check(&self);
    job_destroy(&self);
    require(inject_mapped_bytes() == mapped_bytes, "mappings left behind");
    require(inject_heap_block_count() == heap_blocks, "heap memory left behind");
    require(open_descriptor_count() == descriptors, "descriptors left behind");
}

static void sweep(job model, fault_kind first, fault_kind last) {
    for (run.kind = first; run.kind <= last; run.kind++) {
        for (int persistent = 0; persistent < 2; persistent++) {
            long failed_runs = 0;
            run.persistent = persistent;
            run.nth = 0;
            do {
                run.nth += stride;
                run_once(model);
                failed_runs += run.failures > 0;
            } while (inject_has_struck());
            print_message("%-14s %-10s %4ld runs, %4ld with a named error\n", faults[run.kind].name,
                          persistent ? "persistent" : "once", run.nth / stride, failed_runs);
            require(run.nth > faults[run.kind].least_calls, "too few calls");
            require(failed_runs > 0 || !persistent || !faults[run.kind].words, "no failure at all");
        }
    }
}

static void on_the_thread_engine(void **state) {
    (void)state;
    sweep(small_job(quick_folder(), EBB_ENGINE_THREADS), FAULT_ALLOCATION, FAULT_INTERRUPT);
}

static void on_io_uring(void **state) {
    (void)state;
    if (!rig_has_uring()) {
        skip();
    }
    sweep(small_job(quick_folder(), EBB_ENGINE_URING), FAULT_ALLOCATION, FAULT_FLIP);
}

static void through_the_page_cache(void **state) {
    (void)state;
    job buffered = small_job(quick_folder(), EBB_ENGINE_THREADS);
    buffered.options.disk.buffered = 1;
    sweep(buffered, FAULT_EIO, FAULT_EIO);
}

static int set_up(void **state) {
    (void)state;
    right_digest = small_job_digest(STEPS);
    (void)snprintf(checkpoint, sizeof checkpoint, "%s/ebbtide-test-%d", *quick_folder(), getpid());
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    (void)unlink(checkpoint);
    return 0;
}

/* test_sweep [STRIDE [TEST]] */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 2 ? arguments[2] : "*");
    stride = count > 1 ? strtol(arguments[1], NULL, 10) : stride;
    const struct CMUnitTest tests[] = {cmocka_unit_test(on_the_thread_engine),
                                       cmocka_unit_test(on_io_uring),
                                       cmocka_unit_test(through_the_page_cache)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
