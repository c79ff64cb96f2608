/* Write traps, and the faults that are not theirs. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/trap.h"
#include "testing.h"

enum {
    SIZE_BYTES = 1 << 16
};

static ebb_trap trap;
static volatile char *bytes;

static volatile char *map(int protection) {
    return mmap(NULL, SIZE_BYTES, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int map_bytes(void **state) {
    (void)state;
    bytes = map(PROT_READ | PROT_WRITE);
    return 0;
}

static void spring(void) {
    assert_ok(ebb_os_trap_set(&trap, (void *)bytes, SIZE_BYTES));
    bytes[SIZE_BYTES - 1] = 1;
}

static void a_write_clears_the_trap_and_a_read_does_not(void **state) {
    (void)state;
    assert_ok(ebb_os_trap_set(&trap, (void *)bytes, SIZE_BYTES));
    assert_int_equal(bytes[1], 0);
    assert_true(trap.set);
    bytes[1] = 7;
    assert_false(ebb_os_trap_freeze_if_set(&trap));
    assert_int_equal(bytes[1], 7);
}

static void *write_five(void *unused) {
    bytes[0] = 5;
    return unused;
}

static void a_writer_waits_for_the_thaw(void **state) {
    (void)state;
    pthread_t writer;
    assert_ok(ebb_os_trap_freeze(&trap, (void *)bytes, SIZE_BYTES));
    assert_int_equal(pthread_create(&writer, NULL, write_five, NULL), 0);
    usleep(20000);
    char seen = bytes[0];
    ebb_os_trap_thaw(&trap, false);
    assert_int_equal(pthread_join(writer, NULL), 0);
    assert_int_equal(seen, 0);
    assert_int_equal(bytes[0], 5);
}

static struct sigaction before_reporter;
static int reports[2];

/* As Python's faulthandler does. */
static void report(int number) {
    if (write(reports[1], "!", 1) == 1 && sigaction(number, &before_reporter, NULL) == 0) {
        (void)raise(number);
    }
}

static void enable_reporter(void) {
    struct sigaction action = {.sa_handler = report, .sa_flags = SA_NODEFER};
    (void)sigaction(SIGSEGV, &action, &before_reporter);
}

static void act(char step) {
    if (step == 't') {
        spring();
    } else if (step == 'e') {
        enable_reporter();
    } else if (step == 'd') {
        (void)sigaction(SIGSEGV, &before_reporter, NULL);
    } else if (step == 'k') {
        (void)raise(SIGSEGV);
    } else {
        *map(PROT_READ) = 1;
    }
}

/* A letter for each step: spring a trap, enable or disable the reporter, kill, or fault. */
static void assert_fatal(const char *steps, long report_count) {
    assert_int_equal(pipe(reports), 0);
    pid_t child = fork();
    if (child == 0) {
        (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        (void)signal(SIGSEGV, SIG_DFL);
        alarm(20);
        for (; *steps; steps++) {
            act(*steps);
        }
        _exit(0);
    }
    int outcome = 0;
    char seen[8];
    assert_int_equal(waitpid(child, &outcome, 0), child);
    close(reports[1]);
    assert_true(WIFSIGNALED(outcome) && WTERMSIG(outcome) == SIGSEGV);
    assert_int_equal(read(reports[0], seen, sizeof seen), report_count);
    close(reports[0]);
}

static void a_real_fault_is_reported_once_and_kills(void **state) {
    (void)state;
    assert_fatal("tf", 0);
    assert_fatal("tk", 0);
    assert_fatal("etf", 1);
    assert_fatal("tef", 1);
    assert_fatal("tetf", 1);
    assert_fatal("tetdtf", 0);
    assert_fatal("etdtetdtetdtetdtetf", 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_write_clears_the_trap_and_a_read_does_not),
        cmocka_unit_test(a_writer_waits_for_the_thaw),
        cmocka_unit_test(a_real_fault_is_reported_once_and_kills)};
    return cmocka_run_group_tests(tests, map_bytes, NULL);
}
