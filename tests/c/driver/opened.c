#include "opened.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>

#include "fronts/front.h"

static const char *const BACK_ENDS[] = {"CUDA", "HIP", "ACL"};

/* The last two rows are the calls that surround each of the others. */
static const char *const COUNTERPARTS[][3] = {
    {"cuInit", "hipGetDeviceCount", "aclrtGetDeviceCount"},
    {"cuStreamCreate", "hipStreamCreateWithFlags", "aclrtCreateStream"},
    {"cuStreamDestroy", "hipStreamDestroy", "aclrtDestroyStream"},
    {"cuStreamWaitEvent", "hipStreamWaitEvent", "aclrtStreamWaitEvent"},
    {"cuStreamSynchronize", "hipStreamSynchronize", "aclrtSynchronizeStream"},
    {"cuEventCreate", "hipEventCreateWithFlags", "aclrtCreateEventExWithFlag"},
    {"cuEventDestroy", "hipEventDestroy", "aclrtDestroyEvent"},
    {"cuEventRecord", "hipEventRecord", "aclrtRecordEvent"},
    {"cuEventQuery", "hipEventQuery", "aclrtQueryEventStatus"},
    {"cuEventSynchronize", "hipEventSynchronize", "aclrtSynchronizeEvent"},
    {"cuEventElapsedTime", "hipEventElapsedTime", "aclrtEventElapsedTime"},
    {"cuMemcpyDtoHAsync", "hipMemcpyDtoHAsync", "aclrtMemcpyAsync"},
    {"cuMemcpyHtoDAsync", "hipMemcpyHtoDAsync", "aclrtMemcpyAsync"},
    {"cuMemsetD8Async", "hipMemsetD8Async", "aclrtMemsetAsync"},
    {"cuMemHostRegister", "hipHostRegister", "aclrtHostRegisterV2"},
    {"cuMemHostUnregister", "hipHostUnregister", "aclrtHostUnregister"},
    {"cuMemHostGetDevicePointer", "hipHostGetDevicePointer", "aclrtHostGetDevicePointer"},
    {"cuMemAlloc", "hipMalloc", "aclrtMalloc"},
    {"cuCtxPushCurrent", "hipGetDevice", "aclrtGetCurrentContext"},
    {"cuCtxPopCurrent", "hipSetDevice", "aclrtSetCurrentContext"}};

const char *kernel_release = "6.1.0";

int __wrap_uname(struct utsname *system) {
    (void)snprintf(system->release, sizeof system->release, "%s", kernel_release);
    return 0;
}

vendor tested_vendor(void) {
    const char *name = getenv("STANDIN_BACK_END");
    for (vendor each = CUDA; each <= ACL; each++) {
        if (!name || strcmp(name, BACK_ENDS[each]) == 0) {
            return each;
        }
    }
    abort();
}

ebb_driver_name driver_in(const char *library) {
    return (ebb_driver_name){BACK_ENDS[tested_vendor()], library};
}

const char *named(const char *cuda_call) {
    for (size_t i = 0; i < sizeof COUNTERPARTS / sizeof *COUNTERPARTS; i++) {
        if (strcmp(COUNTERPARTS[i][CUDA], cuda_call) == 0) {
            return COUNTERPARTS[i][tested_vendor()];
        }
    }
    abort();
}

bool is_call(const char *call, const char *cuda_call) {
    return call && strcmp(call, named(cuda_call)) == 0;
}

ebb_status open_and_move_on(ebb_driver **device) {
    (void)aclrtSetDevice(0);
    ebb_status status = ebb_driver_open(driver_in(EBB_STANDIN_PATH), 0, device);
    (void)aclrtSetDevice(1);
    return status;
}

bool thread_is_as_it_was(void) {
    return standin_context_depth() == 0 && standin_thread_device() == 1;
}
