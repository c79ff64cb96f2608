/* Holds our declarations of the driver API against NVIDIA's, where those are installed. */
#include <stdio.h>

#include "driver/cuda_driver.h"
#include "driver/driver.h"
#include "testing.h"

#ifdef EBB_HAS_CUDA_H
#include <cuda.h>

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name);
EBB_CUDA_CONSTANTS(SAME_VALUE)

#define SAME_TYPE(name, suffix, ...) \
    _Static_assert(__builtin_types_compatible_p(ebb_##name, __typeof__(name)), #name);
EBB_CUDA_CALLS(SAME_TYPE)

#define SPELLED(name) #name

static void check_symbol(const char *ours, const char *theirs) {
    /* Its second version, of the same type, is missing from drivers before 12.8. */
    if (strcmp(theirs, "cuEventElapsedTime_v2") != 0) {
        assert_string_equal(ours, theirs);
    }
}

static void each_symbol_is_the_one_that_the_header_picks(void **state) {
    (void)state;
#define SAME_SYMBOL(name, suffix, ...) check_symbol(#name #suffix, SPELLED(name));
    EBB_CUDA_CALLS(SAME_SYMBOL)
}

/* The stub is told from a driver only after every symbol was found in it. */
static void the_toolkits_stub_has_every_symbol(void **state) {
    (void)state;
#ifdef EBB_CUDA_STUB
    ebb_driver *device = NULL;
    assert_fails(ebb_driver_open((ebb_driver_name){"CUDA", EBB_CUDA_STUB}, 0, &device),
                 EBB_UNSUPPORTED, "the toolkit's stub");
#else
    skip();
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_symbol_is_the_one_that_the_header_picks),
        cmocka_unit_test(the_toolkits_stub_has_every_symbol),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#else

int main(void) {
    puts("skipped: cuda.h was not found");
    return 77;
}

#endif
