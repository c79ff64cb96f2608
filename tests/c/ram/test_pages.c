#include "memory/ram/pages.h"
#include "os/memory.h"
#include "testing.h"

#define RUN_BYTES EBB_HUGE_PAGE_BYTES

static bool kernel_cannot_move;

bool __real_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source);
bool __wrap_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source) {
    return !kernel_cannot_move && __real_ebb_os_memory_move(from, to, size_bytes, keep_source);
}

static void classes_waste_at_most_an_eighth(void **state) {
    (void)state;
    for (size_t size_bytes = 4096; size_bytes < 80 * EBB_MIB; size_bytes += 4096) {
        size_t class_bytes = ebb_class_round(size_bytes);
        assert_in_range(class_bytes, size_bytes, size_bytes + size_bytes / 8);
        assert_int_equal(class_bytes % 4096, 0);
        assert_int_equal(ebb_class_bytes(ebb_class_index(class_bytes)), class_bytes);
    }
}

static void recycle_into_a_new_range(void) {
    ebb_pages pages = {.limit_bytes = EBB_GIB};
    void *run = NULL;
    void *range = NULL;
    assert_ok(ebb_pages_take(&pages, RUN_BYTES, &run));
    ((char *)run)[RUN_BYTES - 1] = 42;
    ebb_pages_give(&pages, run, RUN_BYTES);

    assert_ok(ebb_os_memory_reserve(2 * RUN_BYTES, &range));
    assert_ok(ebb_pages_fill(&pages, (char *)range + RUN_BYTES, RUN_BYTES));
    assert_int_equal(((char *)range)[2 * RUN_BYTES - 1], 42);
    assert_int_equal(pages.held_bytes, RUN_BYTES);
    assert_int_equal(pages.idle_bytes, 0);
    ebb_os_memory_unmap(range, 2 * RUN_BYTES);
}

static void idle_pages_are_moved_to_where_they_are_wanted(void **state) {
    (void)state;
    recycle_into_a_new_range();
    kernel_cannot_move = true;
    recycle_into_a_new_range();
    kernel_cannot_move = false;
}

static void idle_pages_of_another_size_make_way(void **state) {
    (void)state;
    ebb_pages pages = {.limit_bytes = 2 * RUN_BYTES};
    void *runs[4];
    for (size_t i = 0; i < 4; i++) {
        assert_ok(ebb_pages_take(&pages, RUN_BYTES / 2, &runs[i]));
    }
    for (size_t i = 0; i < 4; i++) {
        ebb_pages_give(&pages, runs[i], RUN_BYTES / 2);
    }
    assert_int_equal(pages.idle_bytes, 2 * RUN_BYTES);
    assert_ok(ebb_pages_take(&pages, RUN_BYTES, &runs[0]));
    assert_int_equal(pages.held_bytes, 2 * RUN_BYTES);
    assert_int_equal(pages.idle_bytes, RUN_BYTES);
    ebb_pages_give(&pages, runs[0], RUN_BYTES);
    ebb_pages_trim(&pages, 0);
    assert_int_equal(pages.run_count, 0);
}

/* Gives back a range as its runs, in order. */
static char *give_row(ebb_pages *pages, size_t size_bytes) {
    void *range = NULL;
    assert_ok(ebb_os_memory_reserve(size_bytes, &range));
    for (size_t at = 0; at < size_bytes; at += RUN_BYTES) {
        ebb_pages_populate(pages, (char *)range + at, ebb_min(RUN_BYTES, size_bytes - at));
        ebb_pages_give(pages, (char *)range + at, ebb_min(RUN_BYTES, size_bytes - at));
    }
    return range;
}

static void a_row_is_taken_where_it_lies_and_only_once(void **state) {
    (void)state;
    ebb_pages pages = {.limit_bytes = EBB_GIB};
    const size_t ragged_bytes = 2 * RUN_BYTES + RUN_BYTES / 2;
    char *even = give_row(&pages, 4 * RUN_BYTES);
    char *ragged = give_row(&pages, ragged_bytes);
    assert_null(ebb_pages_take_row(&pages, RUN_BYTES, 5 * RUN_BYTES));
    assert_null(ebb_pages_take_row(&pages, RUN_BYTES, ragged_bytes + RUN_BYTES));
    assert_ptr_equal(ebb_pages_take_row(&pages, RUN_BYTES, 3 * RUN_BYTES), even + RUN_BYTES);
    assert_ptr_equal(ebb_pages_take_row(&pages, RUN_BYTES, ragged_bytes), ragged);
    assert_null(ebb_pages_take_row(&pages, RUN_BYTES, 2 * RUN_BYTES));
    assert_ptr_equal(ebb_pages_take_row(&pages, RUN_BYTES, RUN_BYTES), even);
    assert_null(ebb_pages_take_row(&pages, RUN_BYTES, RUN_BYTES));
    assert_int_equal(pages.idle_bytes, 0);
    ebb_os_memory_unmap(even, 4 * RUN_BYTES);
    ebb_os_memory_unmap(ragged, ragged_bytes);
}

static void runs_lifted_in_turn_form_a_row(void **state) {
    (void)state;
    ebb_pages pages = {.limit_bytes = EBB_GIB};
    void *runs[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(ebb_pages_take(&pages, RUN_BYTES, &runs[i]));
        ((char *)runs[i])[RUN_BYTES - 1] = (char)(i + 1);
    }
    for (int i = 0; i < 2; i++) {
        void *lifted = ebb_pages_lift(&pages, runs[i], RUN_BYTES);
        if (!lifted) {
            skip(); /* Linux before 5.7, or an emulator */
        }
        ebb_pages_give(&pages, lifted, RUN_BYTES);
        ebb_os_memory_unmap(runs[i], RUN_BYTES);
    }
    char *row = ebb_pages_take_row(&pages, RUN_BYTES, 2 * RUN_BYTES);
    assert_non_null(row);
    assert_int_equal((uintptr_t)row % EBB_HUGE_PAGE_BYTES, 0);
    assert_int_equal(row[RUN_BYTES - 1], 1);
    assert_int_equal(row[2 * RUN_BYTES - 1], 2);
    ebb_os_memory_unmap(row, 2 * RUN_BYTES);
    ebb_pages_trim(&pages, 0);
    assert_int_equal(pages.vacant_bytes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(classes_waste_at_most_an_eighth),
        cmocka_unit_test(idle_pages_are_moved_to_where_they_are_wanted),
        cmocka_unit_test(a_row_is_taken_where_it_lies_and_only_once),
        cmocka_unit_test(runs_lifted_in_turn_form_a_row),
        cmocka_unit_test(idle_pages_of_another_size_make_way)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
