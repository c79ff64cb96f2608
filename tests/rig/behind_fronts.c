/* Puts the fronts of HIP and ACL on the rig's mock. It cannot tell what the host has seen end, so
 * of the rules about order it checks only that no call passes a kernel that was not submitted. */
#include <stddef.h>

#include "../c/driver/fronts/front.h"

double rig_counter(const char *name);

_Thread_local front_thread this_thread;

/* For the test. */
int front_calls;
const char *front_breach;

static ebb_cu_stream framework_stream;
static double submitted_kernels;

void front_submit(ebb_cu_stream stream) {
    framework_stream = stream;
    submitted_kernels = rig_counter("kernels");
}

bool behind_has_queued_work(ebb_cu_stream stream) {
    return stream == framework_stream && rig_counter("kernels") != submitted_kernels;
}

bool behind_begin(const char *call, ebb_cu_result *result) {
    (void)call;
    *result = EBB_CUDA_SUCCESS;
    front_calls++;
    return true;
}

void behind_end(void) {
}

void behind_forbid(bool is_broken, const char *breach) {
    front_breach = is_broken ? breach : front_breach;
}

#define CANNOT_TELL(question, type) \
    bool question(type subject) {   \
        (void)subject;              \
        return false;               \
    }
CANNOT_TELL(behind_is_unrecorded, ebb_cu_event)
CANNOT_TELL(behind_is_pending, ebb_cu_event)
CANNOT_TELL(behind_is_awaited, ebb_cu_event)
CANNOT_TELL(behind_is_busy, ebb_cu_stream)
CANNOT_TELL(behind_is_mapped, const void *)
