#include "base/numbers.h"
#include "memory/device/advice.h"
#include "testing.h"

/* A bf16 model of 2^30 parameters. */
static const ebb_update_load LOAD = {EBB_GIB, 4 * EBB_GIB, 8 * EBB_GIB, 4 * EBB_GIB};

static ebb_state_mode favoured(ebb_state_mode current, size_t device_gib, double link_bytes_per_s) {
    ebb_update_means means = {device_gib * EBB_GIB, 64 * EBB_GIB, link_bytes_per_s, 2e9, 1.5e9};
    return ebb_favoured_mode(current, &LOAD, &means);
}

static void state_that_fits_belongs_on_the_device(void **state) {
    (void)state;
    for (ebb_state_mode mode = 0; mode < EBB_STATE_MODE_COUNT; mode++) {
        assert_int_equal(favoured(mode, 20, 25e9), EBB_STATE_PLANNED);
    }
}

static void a_slow_link_favours_the_host_and_a_fast_one_the_device(void **state) {
    (void)state;
    assert_int_equal(favoured(EBB_STATE_PLANNED, 4, 6e9), EBB_STATE_HOST);
    assert_int_equal(favoured(EBB_STATE_HOST, 4, 50e9), EBB_STATE_PLANNED);
}

static void a_tie_or_an_unknown_rate_changes_nothing(void **state) {
    (void)state;
    assert_int_equal(favoured(EBB_STATE_VIRTUAL, 4, 25e9), EBB_STATE_VIRTUAL);
    assert_int_equal(favoured(EBB_STATE_HOST, 20, 0), EBB_STATE_HOST);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(state_that_fits_belongs_on_the_device),
        cmocka_unit_test(a_slow_link_favours_the_host_and_a_fast_one_the_device),
        cmocka_unit_test(a_tie_or_an_unknown_rate_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
