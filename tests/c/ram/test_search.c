/* Finding stray pages takes a time that does not grow with the number of blocks. */
#include "memory/ram/store/store.h"
#include "scratch.h"
#include "testing.h"

#define BLOCK_BYTES ((size_t)32 << 10)

enum {
    BLOCK_COUNT = 600
};

static ebb_store store;
static ebb_ram_block *blocks[BLOCK_COUNT];
static size_t probe_count;

bool __real_ebb_os_process_presence(const ebb_process *process, const void *address,
                                    size_t size_bytes, ebb_presence *presence);
bool __wrap_ebb_os_process_presence(const ebb_process *process, const void *address,
                                    size_t size_bytes, ebb_presence *presence) {
    probe_count++;
    return __real_ebb_os_process_presence(process, address, size_bytes, presence);
}

static int open_with_evicted_blocks(void **state) {
    (void)state;
    store = (ebb_store){0};
    assert_ok(ebb_store_open(&store, scratch_disk(), 2 * EBB_MIB));
    for (size_t i = 0; i < BLOCK_COUNT; i++) {
        assert_ok(ebb_store_create(&store, BLOCK_BYTES, EBB_BORN_ON_DISK, &blocks[i]));
    }
    ebb_store_throttle_shared(&store);
    return 0;
}

static int close_store(void **state) {
    (void)state;
    for (size_t i = 0; i < BLOCK_COUNT; i++) {
        if (blocks[i]) {
            ebb_store_destroy(&store, blocks[i]);
        }
    }
    assert_int_equal(ebb_presence_bytes(store.watchlist.known), 0);
    assert_ok(ebb_store_close(&store, 0));
    ebb_map_free(&store.by_address);
    return 0;
}

/* Touches a block, finds it and clears up. Returns how many chunks that asked about. */
static size_t probes_to_find(size_t index) {
    ebb_ram_block *block = blocks[index];
    probe_count = 0;
    block->address[0] = 1;
    while (!ebb_store_search_trails(&store, 1) && !block->watched) {
        assert_false(ebb_store_search_on(&store, 1, SIZE_MAX));
        store.watchlist.searched_count = 0;
    }
    assert_true(block->watched);
    assert_true(ebb_presence_bytes(store.watchlist.known) > 0);
    assert_ok(ebb_store_shed(&store, block->chunks));
    ebb_store_unwatch(&store, block);
    return probe_count;
}

static void two_sweeps_in_opposite_directions_are_followed(void **state) {
    (void)state;
    if (store.process.pagemap < 0) {
        skip();
    }
    (void)probes_to_find(BLOCK_COUNT - 1);
    (void)probes_to_find(0);
    for (size_t i = 3; i < BLOCK_COUNT / 3; i += 3) {
        assert_in_range(probes_to_find(i), 1, 150);
        assert_in_range(probes_to_find(BLOCK_COUNT - 1 - i), 1, 150);
    }
}

static void a_trail_outlives_its_block(void **state) {
    (void)state;
    if (store.process.pagemap < 0) {
        skip();
    }
    (void)probes_to_find(300);
    ebb_store_destroy(&store, blocks[300]);
    blocks[300] = NULL;
    assert_in_range(probes_to_find(290), 1, 100);
}

#define SEARCH_TEST(test) \
    cmocka_unit_test_setup_teardown(test, open_with_evicted_blocks, close_store)

int main(void) {
    const struct CMUnitTest tests[] = {SEARCH_TEST(two_sweeps_in_opposite_directions_are_followed),
                                       SEARCH_TEST(a_trail_outlives_its_block)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
