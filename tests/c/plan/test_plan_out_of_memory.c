/* Fails each of the planner's allocations in turn. The sanitizer build finds what leaks. */
#include "base/numbers.h"
#include "testing.h"
#include "transformer.h"

static long allocations_left = -1;

void *__real_malloc(size_t size_bytes);
void *__real_calloc(size_t count, size_t item_bytes);

void *__wrap_malloc(size_t size_bytes) {
    return allocations_left-- == 0 ? NULL : __real_malloc(size_bytes);
}

void *__wrap_calloc(size_t count, size_t item_bytes) {
    return allocations_left-- == 0 ? NULL : __real_calloc(count, item_bytes);
}

static void every_failed_allocation_is_an_error_with_no_plan(void **state) {
    (void)state;
    transformer model = GPT2_124M;
    model.layer_count = 2;
    model.chunk_bytes = 64 * EBB_MIB;
    sketch step = sketch_transformer(&model);
    ebb_plan_options options = memory_and_disk(1000 * EBB_MIB, 1e9);
    options.tiers[2] = options.tiers[1];
    options.tiers[1].capacity_bytes = 100 * EBB_MIB;
    options.tier_count = 3;
    ebb_plan plan;
    long failing = 0;
    for (;; failing++) {
        allocations_left = failing;
        ebb_status status = ebb_plan_make(&step.trace, &options, &plan);
        if (allocations_left >= 0) {
            allocations_left = -1;
            assert_ok(status);
            break;
        }
        assert_fails(status, EBB_NO_MEMORY, "out of memory");
        assert_null(plan.actions);
    }
    assert_true(failing > 20);
    ebb_plan_free(&plan);
    sketch_free(&step);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_failed_allocation_is_an_error_with_no_plan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
