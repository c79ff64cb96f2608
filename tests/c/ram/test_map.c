#include "base/map.h"
#include "testing.h"

static void agrees_with_an_array(void **state) {
    (void)state;
    enum {
        KEYS = 500
    };
    uintptr_t wanted[KEYS] = {0};
    ebb_map map = {0};
    uint64_t seed = 1;
    for (uintptr_t round = 1; round < 20000; round++) {
        uint32_t index = random_below(&seed, KEYS);
        uint64_t key = (uint64_t)(index + 1) << 21;
        wanted[index] = random_below(&seed, 2) ? round : 0;
        if (wanted[index]) {
            assert_ok(ebb_map_put(&map, key, round));
        } else {
            ebb_map_remove(&map, key);
        }
        uint32_t other = random_below(&seed, KEYS);
        assert_int_equal(ebb_map_get(&map, (uint64_t)(other + 1) << 21), wanted[other]);
    }
    ebb_map_free(&map);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(agrees_with_an_array)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
