/* A job as an ordinary user in a tight container, where the kernel itself does the refusing. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "io/rig.h"
#include "small_job.h"

enum {
    STEPS = 3,
    NOBODY = 65534,
    NO_SECCOMP = 77 /* an exit status */
};

/* The call fails if the low half of its `argument` has one of `bits`, or with no bits always. */
typedef struct refusal {
    int errnum;
    uint32_t call;
    uint32_t argument;
    uint32_t bits;
} refusal;

typedef struct confinement {
    refusal refusals[4];
    bool hides_page_tables; /* as it is for a process that changed its user and did not exec */
    bool loses_uring;
    bool loses_direct;
} confinement;

static uint32_t right_digest;

static void refuse(refusal rule) {
    uint32_t argument_offset = (uint32_t)offsetof(struct seccomp_data, args) + 8 * rule.argument;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, rule.call, rule.bits ? 0 : 2, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument_offset),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, rule.bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (uint32_t)rule.errnum),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {.len = sizeof steps / sizeof *steps, .filter = steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
        _exit(NO_SECCOMP);
    }
}

static void lower_limit(int resource, rlim_t value) {
    struct rlimit limit;
    assert_int_equal(getrlimit((__rlimit_resource_t)resource, &limit), 0);
    limit.rlim_cur = limit.rlim_max = ebb_min(value, limit.rlim_max);
    assert_int_equal(setrlimit((__rlimit_resource_t)resource, &limit), 0);
}

static void confine(const confinement *rules) {
    lower_limit(RLIMIT_MEMLOCK, 8 * EBB_MIB);
    lower_limit(RLIMIT_NOFILE, 1024);
    if (geteuid() == 0) {
        assert_true(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    }
    assert_int_equal(prctl(PR_SET_DUMPABLE, !rules->hides_page_tables), 0);
    for (const refusal *rule = rules->refusals; rule < rules->refusals + 4 && rule->errnum;
         rule++) {
        refuse(*rule);
    }
}

static void train_confined(const confinement *rules) {
    static const char *const folder = "/var/tmp";
    job self = small_job(&folder, EBB_ENGINE_AUTO);
    confine(rules);
    assert_ok(job_open(&self));
    ebb_queue_info disk = {.struct_size = sizeof disk};
    assert_ok(ebb_queue_describe(self.ram->store.queue, &disk));
    assert_false(rules->loses_uring && disk.engine == EBB_ENGINE_URING);
    assert_false(rules->loses_direct && disk.direct);
    assert_false(rules->hides_page_tables && self.ram->store.process.pagemap >= 0);
    while (self.steps < STEPS) {
        assert_ok(job_step(&self));
    }
    ebb_report report;
    ebb_sched_report(&self.ram->sched, &report);
    assert_in_range(report.peak_bytes, 1, report.budget_bytes);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        assert_true(report.roles[role].read_bytes > 0);
    }
    assert_ok(ebb_ram_close(self.ram));
    assert_int_equal(job_digest(&self), right_digest);
    job_destroy(&self);
}

/* The parent has started no threads, not even OpenMP's, so its child can. */
static void trains_within(void **state) {
    pid_t child = fork();
    if (child == 0) {
        (void)setenv("CMOCKA_TEST_ABORT", "1", 1); /* or it would go on with the parent's tests */
        right_digest = small_job_digest(STEPS);
        train_confined(*state);
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == NO_SECCOMP) {
        skip();
    }
    assert_int_equal(status, 0);
}

#define CONFINED(title, ...)                                                           \
    {                                                                                  \
        .name = (title), .test_func = trains_within, .initial_state = &(confinement) { \
            __VA_ARGS__                                                                \
        }                                                                              \
    }

int main(void) {
    const refusal no_direct = {EINVAL, SYS_fcntl, 2, O_DIRECT};
    const struct CMUnitTest tests[] = {
        CONFINED("an ordinary user", .loses_uring = false),
        CONFINED("no page tables", .hides_page_tables = true),
        CONFINED("io_uring forbidden", {{EPERM, SYS_io_uring_setup, 0, 0}}, .loses_uring = true),
        CONFINED("a ring that cannot be entered", {{EPERM, SYS_io_uring_enter, 0, 0}},
                 .loses_uring = true),
        CONFINED("no O_DIRECT", {no_direct}, .loses_uring = true, .loses_direct = true),
        CONFINED("a sandbox with few system calls",
                 {no_direct,
                  {ENOSYS, SYS_io_uring_setup, 0, 0},
                  {EOPNOTSUPP, SYS_fallocate, 0, 0},
                  {EINVAL, SYS_mremap, 0, 0}},
                 .loses_uring = true, .loses_direct = true)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
