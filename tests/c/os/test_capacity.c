/* Containers' memory limits, on made-up files. */
#include <stdio.h>
#include <unistd.h>

#include "mock_root.h"
#include "os/capacity.h"
#include "testing.h"

#define V1_AT(top) "40 36 0:36 " top " /v1 rw,relatime shared:9 - cgroup cgroup rw,cpu,memory\n"
#define V2_AT(top) "46 36 0:42 " top " /v2 rw - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1_LIMIT "/memory.limit_in_bytes"

enum {
    MOST_FILES = 6,
    MACHINE_AVAILABLE_BYTES = 100 * 1024
};

typedef struct machine {
    const char *groups;
    const char *mounts;
    const char *files[MOST_FILES][2];
} machine;

static void write_text(const mock_root *root, const char *name, const char *text) {
    assert_true(mock_root_write(root, name, text, strlen(text)));
}

static ebb_capacity capacity_of(machine mock) {
    mock_root root;
    assert_true(mock_root_create(&root));
    write_text(&root, "proc/meminfo", "MemFree: 7 kB\nMemAvailable:     100 kB\n");
    write_text(&root, "proc/self/cgroup", mock.groups);
    write_text(&root, "proc/self/mountinfo", mock.mounts);
    for (size_t i = 0; i < MOST_FILES && mock.files[i][0]; i++) {
        write_text(&root, mock.files[i][0], mock.files[i][1]);
    }
    ebb_capacity capacity = ebb_os_capacity(root.path);
    mock_root_remove(&root);
    return capacity;
}

static void with_no_limit_the_machine_counts(void **state) {
    (void)state;
    size_t machine_bytes = ebb_os_capacity("/no such folder").total_bytes;
    const machine unlimited[] = {
        {"", "", {{0}}},
        {"0::/a\n", V2_AT("/"), {{"v2/a/memory.max", "max\n"}}},
        {"0::/a\n", V2_AT("/"), {{"v2/b/memory.max", "1000\n"}}},
        {"4:memory:/\n", V1_AT("/"), {{"v1" V1_LIMIT, "9223372036854771712\n"}}},
        {"4:memory:/\n", V1_AT("/"), {{"v1" V1_LIMIT, "-1\n"}}},
        {"5:cpu:/x\n4:memory:/y\n", V1_AT("/"), {{"v1/x" V1_LIMIT, "1000\n"}}}};
    assert_true(machine_bytes > MACHINE_AVAILABLE_BYTES);
    for (size_t i = 0; i < sizeof unlimited / sizeof *unlimited; i++) {
        assert_int_equal(capacity_of(unlimited[i]).total_bytes, machine_bytes);
        assert_int_equal(capacity_of(unlimited[i]).available_bytes, MACHINE_AVAILABLE_BYTES);
    }
}

static void the_lowest_limit_on_the_way_up_counts(void **state) {
    (void)state;
    const machine limited[] = {
        {"0::/\n", V2_AT("/"), {{"v2/memory.max", "2000\n"}}},
        {"0::/a/b\n", V2_AT("/"), {{"v2/a/memory.max", "2000"}, {"v2/a/b/memory.max", "3000"}}},
        {"0::/a/b\n", V2_AT("/"), {{"v2/a/memory.max", "3000"}, {"v2/a/b/memory.max", "2000"}}},
        {"0::/../b\n", V2_AT("/"), {{"v2/memory.max", "2000"}, {"b/memory.max", "1000"}}},
        {"4:cpu,memory:/job:1/step\n0::/\n",
         V1_AT("/") V2_AT("/"),
         {{"v1/job:1" V1_LIMIT, "2000"}}},
        {"4:memory:/docker/x\n", V1_AT("/docker/x"), {{"v1" V1_LIMIT, "2000"}}},
        {"4:memory:/docker/x/y\n", V1_AT("/docker/x"), {{"v1/y" V1_LIMIT, "2000"}}},
        {"0::/a\\x2db/c\n", V2_AT("/a\\134x2db"), {{"v2/c/memory.max", "2000"}}}};
    for (size_t i = 0; i < sizeof limited / sizeof *limited; i++) {
        assert_int_equal(capacity_of(limited[i]).total_bytes, 2000);
    }
}

static void idle_page_cache_is_available_and_a_siblings_memory_is_not(void **state) {
    (void)state;
    machine crowded = {"0::/a/b\n",
                       V2_AT("/"),
                       {{"v2/a/b/memory.max", "5000\n"},
                        {"v2/a/b/memory.current", "1000\n"},
                        {"v2/a/memory.max", "9000\n"},
                        {"v2/a/memory.current", "8500\n"},
                        {"v2/a/memory.stat", "active_file 1\ninactive_file 700\n"}}};
    assert_int_equal(capacity_of(crowded).total_bytes, 5000);
    assert_int_equal(capacity_of(crowded).available_bytes, 1200);
}

static void the_limit_that_throttles_counts_as_the_one_that_kills(void **state) {
    (void)state;
    const machine throttled[] = {
        {"0::/a\n", V2_AT("/"), {{"v2/a/memory.high", "2000"}, {"v2/a/memory.max", "max"}}},
        {"0::/a\n", V2_AT("/"), {{"v2/a/memory.high", "max"}, {"v2/a/memory.max", "2000"}}},
        {"0::/a\n", V2_AT("/"), {{"v2/a/memory.high", "3000"}, {"v2/a/memory.max", "2000"}}},
        {"0::/a/b\n", V2_AT("/"), {{"v2/a/memory.high", "2000"}, {"v2/a/b/memory.max", "3000"}}}};
    for (size_t i = 0; i < sizeof throttled / sizeof *throttled; i++) {
        assert_int_equal(capacity_of(throttled[i]).total_bytes, 2000);
        assert_int_equal(capacity_of(throttled[i]).available_bytes, 2000);
    }
}

/* Of four ranks. This one is in /job/rank, and `limit_file` says 8000. */
static size_t share_of(const char *limit_file, const char *processes, const char *other_file,
                       const char *other_text) {
    machine mock = {
        "0::/job/rank\n",
        V2_AT("/"),
        {{limit_file, "8000"}, {"v2/job/rank/cgroup.procs", processes}, {other_file, other_text}}};
    return ebb_capacity_per_rank(capacity_of(mock), 4);
}

static void ranks_divide_only_a_limit_that_they_may_share(void **state) {
    (void)state;
    const char *own = "v2/job/rank/memory.max";
    const char *above = "v2/job/memory.max";
    char alone[32];
    char with_another[32];
    char child_status[48];
    (void)snprintf(alone, sizeof alone, "%d\n", getpid());
    (void)snprintf(with_another, sizeof with_another, "%d\n9999999\n", getpid());
    (void)snprintf(child_status, sizeof child_status, "Pid:\t9999999\nPPid:\t%d\n", getpid());

    assert_int_equal(share_of(own, alone, NULL, NULL), 8000);
    assert_int_equal(share_of(above, alone, NULL, NULL), 8000);
    assert_int_equal(share_of(own, with_another, "proc/9999999/status", child_status), 8000);
    assert_int_equal(share_of(own, alone, "v2/job/other/cgroup.procs", "9999999\n"), 8000);

    assert_int_equal(share_of(own, "", NULL, NULL), 2000);
    assert_int_equal(share_of(own, with_another, "proc/9999999/status", "PPid:\t0\n"), 2000);
    assert_int_equal(share_of(own, alone, "v2/job/rank/inner/cgroup.procs", "9999999\n"), 2000);
    assert_int_equal(share_of(above, alone, "v2/job/other/cgroup.procs", "9999999\n"), 2000);
    assert_int_equal(share_of(above, alone, "v2/job/cgroup.procs", "9999999\n"), 2000);
    assert_int_equal(share_of(above, with_another, NULL, NULL), 2000);

    machine container = {
        "0::/\n", V2_AT("/"), {{"v2/memory.max", "8000"}, {"v2/cgroup.procs", alone}}};
    assert_int_equal(ebb_capacity_per_rank(capacity_of(container), 4), 8000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_no_limit_the_machine_counts),
        cmocka_unit_test(the_lowest_limit_on_the_way_up_counts),
        cmocka_unit_test(the_limit_that_throttles_counts_as_the_one_that_kills),
        cmocka_unit_test(ranks_divide_only_a_limit_that_they_may_share),
        cmocka_unit_test(idle_page_cache_is_available_and_a_siblings_memory_is_not)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
