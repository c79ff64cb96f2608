/* Shedding a mapped file behind a copy, with and without page tables, and with no help from
 * MADV_PAGEOUT, which a sandbox may lack too. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/numbers.h"
#include "os/memory.h"
#include "os/source.h"
#include "testing.h"

#define MAPPED_BYTES (6 * EBB_MIB)
#define FILE_OFFSET (64 * EBB_KIB)
#define STRIDE_BYTES (EBB_MIB + 24)

/* The source starts and the file ends inside a page. */
#define SKEW_BYTES 100
#define SOURCE_BYTES (MAPPED_BYTES - 2 * SKEW_BYTES)
#define EDGE_BYTES (2 * ebb_os_memory_page_bytes())

static ebb_process seeing;
static ebb_process blind = {.statm = -1, .pagemap = -1};
static char name[32];
static char *wanted;

void __wrap_ebb_os_memory_page_out(const void *address, size_t size_bytes) {
    (void)address, (void)size_bytes;
}

static int set_up(void **state) {
    (void)state;
    uint64_t seed = 1;
    wanted = calloc(1, MAPPED_BYTES);
    for (size_t i = 0; wanted && i < MAPPED_BYTES - SKEW_BYTES; i += 61) {
        wanted[i] = (char)random_next(&seed);
    }
    memcpy(name, "some weights-XXXXXX", sizeof "some weights-XXXXXX");
    int file = mkstemp(name);
    ssize_t written = pwrite(file, wanted, MAPPED_BYTES - SKEW_BYTES, FILE_OFFSET);
    return close(file) || written != MAPPED_BYTES - SKEW_BYTES || ebb_os_process_open(&seeing);
}

static int tear_down(void **state) {
    (void)state;
    (void)unlink(name);
    free(wanted);
    ebb_os_process_close(&seeing);
    return 0;
}

static char *map_file(int flags) {
    int file = open(name, O_RDWR | O_CLOEXEC);
    char *mapped = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, flags, file, FILE_OFFSET);
    assert_true(mapped != MAP_FAILED && close(file) == 0);
    return mapped;
}

/* Reads and unmaps it. Returns how much of the file was left in the process. */
static size_t left_by_a_copy(const ebb_process *process, char *mapped) {
    ebb_source source = ebb_os_source_open(process, mapped + SKEW_BYTES);
    for (size_t start = 0; start < SOURCE_BYTES; start += STRIDE_BYTES) {
        size_t size_bytes = ebb_min(STRIDE_BYTES, SOURCE_BYTES - start);
        assert_int_equal(
            memcmp(mapped + SKEW_BYTES + start, wanted + SKEW_BYTES + start, size_bytes), 0);
        ebb_os_source_shed(&source, start + size_bytes);
    }
    ebb_os_source_close(&source);
    ebb_presence left;
    (void)ebb_os_process_presence(&seeing, mapped, MAPPED_BYTES, &left);
    assert_int_equal(memcmp(mapped, wanted, MAPPED_BYTES), 0);
    assert_int_equal(munmap(mapped, MAPPED_BYTES), 0);
    return left.file_bytes;
}

static void a_mapped_file_leaves_the_process(void **state) {
    (void)state;
    assert_int_equal(left_by_a_copy(&seeing, map_file(MAP_PRIVATE)), 0);
    assert_in_range(left_by_a_copy(&blind, map_file(MAP_PRIVATE)), 0, EDGE_BYTES);
    assert_in_range(left_by_a_copy(&blind, map_file(MAP_SHARED)), 0, EDGE_BYTES);
}

static void so_does_one_that_is_cut_into_several_mappings(void **state) {
    (void)state;
    char *mapped = map_file(MAP_PRIVATE);
    assert_int_equal(mprotect(mapped + 3 * EBB_MIB, EBB_MIB / 2, PROT_READ), 0);
    assert_in_range(left_by_a_copy(&blind, mapped), 0, EDGE_BYTES);
}

/* The kernel may map pages again around a fault, as far as a huge page reaches. */
static void written_pages_stay_and_the_others_go(void **state) {
    (void)state;
    const size_t places[] = {0, SKEW_BYTES + STRIDE_BYTES - 1, SKEW_BYTES + STRIDE_BYTES + 1,
                             MAPPED_BYTES - 1};
    char *mapped = map_file(MAP_PRIVATE);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        mapped[places[i]] = ++wanted[places[i]];
    }
    assert_in_range(left_by_a_copy(&blind, mapped), 0, EBB_HUGE_PAGE_BYTES);
}

static void nothing_is_dropped_that_cannot_be_shown_to_be_clean(void **state) {
    (void)state;
    char *mapped = map_file(MAP_PRIVATE);
    mapped[EBB_MIB] = ++wanted[EBB_MIB];
    assert_int_equal(unlink(name), 0);
    (void)left_by_a_copy(&blind, mapped);

    void *anonymous = NULL;
    assert_ok(ebb_os_memory_reserve(MAPPED_BYTES, &anonymous));
    (void)left_by_a_copy(&blind, memcpy(anonymous, wanted, MAPPED_BYTES));
}

#define SOURCE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        SOURCE_TEST(a_mapped_file_leaves_the_process),
        SOURCE_TEST(so_does_one_that_is_cut_into_several_mappings),
        SOURCE_TEST(written_pages_stay_and_the_others_go),
        SOURCE_TEST(nothing_is_dropped_that_cannot_be_shown_to_be_clean)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
