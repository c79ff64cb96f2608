/* Streams: what they move, what they leave in the page cache, and how each system call may fail. */
#include "testing.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "base/error.h"
#include "base/numbers.h"
#include "io/stream.h"
#include "os/file.h"

#define SLICE EBB_STREAM_SLICE_BYTES
#define LARGE_BYTES (6 * SLICE + 12345)

static char path[64];
static char *data, *copy;

typedef struct fault_plan {
    int calls_to_failure; /* 0: none */
    int errnum;
    bool stammer; /* transfers are interrupted, or move only a part */
    bool cannot_reserve;
} fault_plan;
static fault_plan faults;

static bool fails_now(void) {
    return faults.calls_to_failure > 0 && --faults.calls_to_failure == 0;
}

static int64_t allowed(size_t size_bytes) {
    static uint64_t seed = 1;
    if (fails_now()) {
        return -faults.errnum;
    }
    if (!faults.stammer) {
        return (int64_t)size_bytes;
    }
    return random_below(&seed, 2) ? -EINTR : 1 + (int64_t)random_below(&seed, (uint32_t)size_bytes);
}

__typeof__(ebb_os_file_allocate) __real_ebb_os_file_allocate;
__typeof__(ebb_os_file_read) __real_ebb_os_file_read;
__typeof__(ebb_os_file_write) __real_ebb_os_file_write;
__typeof__(ebb_os_file_write_out) __real_ebb_os_file_write_out;
__typeof__(ebb_os_file_sync) __real_ebb_os_file_sync;

int __wrap_ebb_os_file_allocate(int file, uint64_t offset, uint64_t size_bytes) {
    if (faults.cannot_reserve) {
        return -EOPNOTSUPP;
    }
    return fails_now() ? -faults.errnum : __real_ebb_os_file_allocate(file, offset, size_bytes);
}

int64_t __wrap_ebb_os_file_read(int file, void *buffer, size_t size_bytes, uint64_t offset) {
    int64_t result = allowed(size_bytes);
    return result <= 0 ? result : __real_ebb_os_file_read(file, buffer, (size_t)result, offset);
}

int64_t __wrap_ebb_os_file_write(int file, const void *buffer, size_t size_bytes, uint64_t offset) {
    int64_t result = allowed(size_bytes);
    return result <= 0 ? result : __real_ebb_os_file_write(file, buffer, (size_t)result, offset);
}

int __wrap_ebb_os_file_write_out(int file, uint64_t offset, uint64_t size_bytes) {
    return fails_now() ? -faults.errnum : __real_ebb_os_file_write_out(file, offset, size_bytes);
}

int __wrap_ebb_os_file_sync(int file) {
    return fails_now() ? -faults.errnum : __real_ebb_os_file_sync(file);
}

static ebb_status write_file(size_t size_bytes) {
    ebb_stream *stream;
    unlink(path);
    EBB_TRY(ebb_stream_open(path, size_bytes, true, &stream));
    ebb_status status = ebb_stream_move(stream, true, data, size_bytes);
    if (status == EBB_OK) {
        assert_int_equal(ebb_stream_take_crc32c(stream), ebb_crc32c(0, data, size_bytes));
        status = ebb_stream_finish(stream);
    }
    ebb_stream_close(stream);
    return status;
}

/* Reads in two calls, each with its own checksum. */
static ebb_status read_file(size_t size_bytes) {
    ebb_stream *stream;
    EBB_TRY(ebb_stream_open(path, size_bytes, false, &stream));
    memset(copy, 0, size_bytes);
    ebb_status status = EBB_OK;
    size_t cuts[] = {0, size_bytes / 3, size_bytes};
    for (size_t i = 0; i < 2 && status == EBB_OK; i++) {
        size_t part_bytes = cuts[i + 1] - cuts[i];
        status = ebb_stream_move(stream, false, copy + cuts[i], part_bytes);
        uint32_t crc = ebb_stream_take_crc32c(stream);
        assert_true(status != EBB_OK || crc == ebb_crc32c(0, data + cuts[i], part_bytes));
    }
    ebb_stream_close(stream);
    assert_true(status != EBB_OK || memcmp(copy, data, size_bytes) == 0);
    return status;
}

static void bytes_come_back_through_short_and_interrupted_transfers(void **state) {
    (void)state;
    size_t sizes[] = {0, 1, SLICE, 2 * SLICE + 1};
    for (size_t i = 0; i < 8; i++) {
        faults = (fault_plan){.stammer = i % 2, .cannot_reserve = i % 2};
        assert_ok(write_file(sizes[i / 2]));
        assert_ok(read_file(sizes[i / 2]));
    }
}

/* Fails the first system call, then the second, until `job` has none left. */
static void fail_each_call(ebb_status (*job)(size_t), int errnum, ebb_status wanted, int calls) {
    for (int call = 1; call <= calls; call++) {
        faults = (fault_plan){.calls_to_failure = call, .errnum = errnum};
        assert_fails(job(2 * SLICE + 1), wanted, path);
    }
    faults.calls_to_failure = calls + 1;
    assert_ok(job(2 * SLICE + 1));
}

static void every_failure_is_reported(void **state) {
    (void)state;
    fail_each_call(write_file, ENOSPC, EBB_DISK_FULL, 6);
    fail_each_call(write_file, EIO, EBB_IO, 6);
    fail_each_call(read_file, EIO, EBB_IO, 4);
    fail_each_call(read_file, 0, EBB_CORRUPT, 4);
}

static void misuse_is_refused(void **state) {
    (void)state;
    ebb_stream *stream;
    assert_fails(ebb_stream_open(path, 1, false, &stream), EBB_IO, "No such file");
    assert_ok(write_file(100));
    assert_fails(ebb_stream_open(path, 1, true, &stream), EBB_IO, "exists");
    assert_fails(ebb_stream_open(path, 101, false, &stream), EBB_CORRUPT, "100 bytes, not 101");
    assert_null(stream);
    unlink(path);
    assert_fails(ebb_stream_open(path, UINT64_MAX / 4, true, &stream), EBB_DISK_FULL, "no space");
    unlink(path);
    assert_ok(ebb_stream_open(path, 10, true, &stream));
    assert_fails(ebb_stream_move(stream, true, data, 11), EBB_INVALID, "past the end");
    assert_fails(ebb_stream_finish(stream), EBB_INVALID, "not written to its end");
    ebb_stream_close(stream);
}

static size_t cached_bytes(void) {
    static unsigned char pages[LARGE_BYTES / 4096 + 1];
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), count = 0;
    int file = open(path, O_RDONLY);
    void *mapping = mmap(NULL, LARGE_BYTES, PROT_NONE, MAP_SHARED, file, 0);
    assert_int_equal(mincore(mapping, LARGE_BYTES, pages), 0);
    for (size_t i = 0; i < LARGE_BYTES / page_bytes; i++) {
        count += pages[i] & 1;
    }
    munmap(mapping, LARGE_BYTES);
    close(file);
    return count * page_bytes;
}

static void the_page_cache_keeps_only_a_few_slices(void **state) {
    (void)state;
    assert_ok(write_file(LARGE_BYTES));
    ebb_os_file_facts facts;
    int file = open(path, O_RDONLY);
    assert_int_equal(ebb_os_file_inspect(file, &facts), 0);
    close(file);
    if (facts.in_memory) {
        skip();
    }
    assert_int_equal(cached_bytes(), 0);

    ebb_stream *stream;
    assert_ok(ebb_stream_open(path, LARGE_BYTES, false, &stream));
    assert_ok(ebb_stream_move(stream, false, copy, LARGE_BYTES - 1));
    assert_in_range(cached_bytes(), 0, 2 * SLICE);
    ebb_stream_close(stream);

    unlink(path);
    assert_ok(ebb_stream_open(path, LARGE_BYTES, true, &stream));
    assert_ok(ebb_stream_move(stream, true, data, LARGE_BYTES));
    assert_in_range(cached_bytes(), 0, 2 * SLICE);
    ebb_stream_close(stream);
}

static int clean_up(void **state) {
    (void)state;
    faults = (fault_plan){0};
    unlink(path);
    return 0;
}

int main(void) {
    static uint32_t words[2][LARGE_BYTES / 4 + 1];
    uint64_t seed = 1;
    for (size_t i = 0; i <= LARGE_BYTES / 4; i++) {
        words[0][i] = random_next(&seed);
    }
    data = (char *)words[0];
    copy = (char *)words[1];
    (void)snprintf(path, sizeof path, "stream-%d.tmp", (int)getpid());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(bytes_come_back_through_short_and_interrupted_transfers,
                                  clean_up),
        cmocka_unit_test_teardown(every_failure_is_reported, clean_up),
        cmocka_unit_test_teardown(misuse_is_refused, clean_up),
        cmocka_unit_test_teardown(the_page_cache_keeps_only_a_few_slices, clean_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
