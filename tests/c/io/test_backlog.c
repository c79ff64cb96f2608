/* The order of transfers, with the test playing the engine. */
#include <errno.h>

#include "io/backlog.h"
#include "testing.h"

enum {
    BLOCK = 16,
    LONG_LINE = 100
};

static char memory[LONG_LINE * BLOCK];
static ebb_swap_file file = {.folder = "here", .descriptor = -1};
static const ebb_stripes stripes = {.files = &file, .file_count = 1, .stripe_bytes = BLOCK};

static ebb_ticket add(ebb_backlog *backlog, ebb_direction direction, size_t blocks) {
    ebb_request request = {direction, memory, blocks * BLOCK, 0};
    ebb_ticket ticket = 0;
    bool room = false;
    assert_ok(ebb_backlog_add(backlog, &request, 1, &ticket, &room));
    return ticket;
}

static ebb_transfer take(ebb_backlog *backlog) {
    ebb_transfer transfer;
    assert_true(ebb_backlog_take(backlog, false, &transfer));
    return transfer;
}

/* One direction fills the depth and has a long line; then the other arrives with one as long. */
static void expect_even_shares(uint32_t depth, ebb_direction early) {
    ebb_backlog backlog;
    ebb_backlog_init(&backlog, &stripes, BLOCK, depth);
    ebb_transfer flying[4];
    ebb_transfer one_too_many;
    add(&backlog, early, LONG_LINE);
    for (size_t i = 0; i < depth; i++) {
        flying[i] = take(&backlog);
    }
    add(&backlog, !early, LONG_LINE);
    size_t late_count = 0;
    for (size_t i = 0; i < 48; i++) {
        assert_false(ebb_backlog_take(&backlog, false, &one_too_many));
        ebb_backlog_finish(&backlog, &flying[i % depth]);
        flying[i % depth] = take(&backlog);
        late_count += flying[i % depth].direction != early;
        assert_true(late_count > 0);
    }
    assert_in_range(late_count, 23, 25);
    ebb_backlog_destroy(&backlog);
}

static void neither_direction_starves(void **state) {
    (void)state;
    for (uint32_t depth = 1; depth <= 4; depth++) {
        expect_even_shares(depth, EBB_WRITE);
        expect_even_shares(depth, EBB_READ);
    }
}

static void a_line_is_first_in_first_out(void **state) {
    (void)state;
    ebb_backlog backlog;
    ebb_backlog_init(&backlog, &stripes, BLOCK, 1);
    ebb_ticket tickets[600]; /* more than the first segment of jobs */
    for (size_t i = 0; i < 600; i++) {
        tickets[i] = add(&backlog, EBB_READ, 2);
    }
    for (size_t i = 0; i < 2 * 600; i++) {
        ebb_transfer transfer = take(&backlog);
        assert_ptr_equal(transfer.buffer, memory + i % 2 * BLOCK);
        ebb_backlog_finish(&backlog, &transfer);
        assert_int_equal(ebb_backlog_is_running(&backlog, tickets[i / 2]), i % 2 == 0);
    }
    ebb_backlog_destroy(&backlog);
}

static void a_failed_request_ends_only_when_its_buffer_is_left_alone(void **state) {
    (void)state;
    ebb_backlog backlog;
    ebb_backlog_init(&backlog, &stripes, BLOCK, 2);
    ebb_ticket doomed = add(&backlog, EBB_READ, LONG_LINE);
    ebb_ticket next = add(&backlog, EBB_READ, 1);
    ebb_transfer first = take(&backlog);
    ebb_transfer second = take(&backlog);
    first.errnum = EIO;
    ebb_backlog_finish(&backlog, &first);
    assert_true(ebb_backlog_is_running(&backlog, doomed));
    assert_int_equal(take(&backlog).job->ticket, next);
    second.errnum = EBADF;
    ebb_backlog_finish(&backlog, &second);
    assert_fails(ebb_backlog_wait(&backlog, doomed), EBB_IO, strerror(EIO));
    ebb_backlog_destroy(&backlog);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neither_direction_starves),
        cmocka_unit_test(a_line_is_first_in_first_out),
        cmocka_unit_test(a_failed_request_ends_only_when_its_buffer_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
