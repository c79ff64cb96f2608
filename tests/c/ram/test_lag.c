/* The margin, on a kernel whose quick count of a process's pages lags behind the exact one. */
#include <stdio.h>
#include <unistd.h>

#include "memory/ram/internal.h"
#include "memory/ram/sharing.h"
#include "os/memory.h"
#include "scratch.h"
#include "testing.h"

#define BUDGET_BYTES (1000 * EBB_MIB)
#define MARGIN_BYTES (10 * EBB_MIB)

static ebb_ram *ram;
static size_t counted_mib;
static size_t exact_mib;   /* 0: the kernel does not tell */
static size_t growing_mib; /* another thread takes this while the exact size is found */
static bool is_real;

ssize_t __real_pread64(int file, void *buffer, size_t size_bytes, off_t offset);
ssize_t __wrap_pread64(int file, void *buffer, size_t size_bytes, off_t offset) {
    if (file != ram->store.process.statm) {
        return __real_pread64(file, buffer, size_bytes, offset);
    }
    return snprintf(buffer, size_bytes, "0 %zu 0\n",
                    counted_mib * EBB_MIB / ebb_os_memory_page_bytes());
}

uint64_t __real_ebb_os_text_number(const char *, const char *, const char *, uint64_t);
uint64_t __wrap_ebb_os_text_number(const char *folder, const char *name, const char *prefix,
                                   uint64_t otherwise) {
    if (is_real || strcmp(name, "smaps_rollup") != 0) {
        return __real_ebb_os_text_number(folder, name, prefix, otherwise);
    }
    counted_mib += growing_mib;
    return exact_mib ? (exact_mib + growing_mib) * EBB_KIB : otherwise;
}

static void open_session(size_t counted, size_t exact) {
    counted_mib = counted;
    exact_mib = exact;
    assert_ok(ebb_ram_create(&ram));
    assert_ok(ebb_ram_open(ram, &(ebb_ram_options){BUDGET_BYTES, MARGIN_BYTES, scratch_disk()}));
}

static int close_session(void **state) {
    (void)state;
    assert_ok(ebb_ram_close(ram));
    ebb_ram_destroy(ram);
    growing_mib = 0;
    is_real = false;
    return 0;
}

/* What the pool must leave to the rest of the process, besides the margin that was asked for. */
static size_t left_mib(void) {
    assert_ok(ebb_ram_vacate(ram, 0));
    return (BUDGET_BYTES - MARGIN_BYTES - ram->store.pages.limit_bytes) / EBB_MIB;
}

static size_t left_mib_after_a_step(size_t exact) {
    exact_mib = exact;
    assert_ok(ebb_sched_end_step(&ram->sched, NULL));
    return left_mib();
}

static void the_largest_lag_so_far_is_kept_free(void **state) {
    (void)state;
    open_session(300, 320);
    assert_int_equal(left_mib(), 320);
    assert_int_equal(left_mib_after_a_step(400), 400);
    assert_int_equal(left_mib_after_a_step(400), 400);
    assert_int_equal(left_mib_after_a_step(310), 400);
    exact_mib = 450;
    assert_ok(ebb_ram_check_watched(ram));
    assert_int_equal(left_mib(), 450);
}

static void neither_silence_nor_growth_is_lag(void **state) {
    (void)state;
    open_session(300, 0);
    assert_int_equal(left_mib_after_a_step(250), 300);
    growing_mib = 50;
    assert_int_equal(left_mib_after_a_step(300), 350);
}

static void this_kernels_exact_size_can_be_read(void **state) {
    (void)state;
    is_real = true;
    open_session(0, 0);
    assert_true(ram->budget.lag_bytes > 0 || access("/proc/self/smaps_rollup", R_OK) != 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(the_largest_lag_so_far_is_kept_free, close_session),
        cmocka_unit_test_teardown(neither_silence_nor_growth_is_lag, close_session),
        cmocka_unit_test_teardown(this_kernels_exact_size_can_be_read, close_session)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
