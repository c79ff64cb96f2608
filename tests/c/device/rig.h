/* Plays the framework: tensors on the stand-in, their allocators, and the memory's callbacks.
 * It keeps the first failure, and from then on its functions do nothing. */
#ifndef EBB_TEST_DEVICE_RIG_H
#define EBB_TEST_DEVICE_RIG_H

#include "allocator.h"
#include "base/error.h"
#include "base/list.h"
#include "base/numbers.h"
#include "host_side.h"
#include "kernels.h"
#include "opened.h"

#define SEGMENT_BYTES (16 * EBB_KIB)
#define AMPLE_BYTES EBB_GIB

/* Only every so many of a long series is run under a sanitizer, which is several times slower, or
 * on HIP and ACL, unless STANDIN_WHOLE_SERIES is set. */
size_t thinning(void);

typedef struct tensor {
    ebb_link link;
    view view; /* with no address unless it is usable */
    ebb_block *block;
    bool adopted; /* until it is disowned */
    bool kept;    /* by the workload */
    double squares;
    uint32_t checksum;
} tensor;

typedef struct rig_options {
    standin_options standin;
    size_t device_bytes;
    size_t margin_bytes;
    size_t page_bytes;
    size_t pinned_bytes;
    size_t arena_bytes; /* for the first stream; 0 is plenty */
    ebb_ram *host;
    ebb_state_mode mode;
    bool real_disk; /* otherwise swap space is in memory, so that a thousand runs are quick */
} rig_options;

typedef struct rig {
    ebb_driver *device;
    ebb_device *memory;
    ebb_sched *sched;
    ebb_policy policy;
    ebb_error error;
    bool own_wait_failed;     /* so the memory may not know of that error */
    ebb_device_stream stream; /* the current one, of the allocators' two */
    allocator allocators[2];
    ebb_list tensors;
    size_t used_bytes;
    size_t recent_peak_bytes;
    size_t peak_bytes;
    size_t cached_bytes;      /* a test says what the allocators reserve, and can give back */
    size_t wasted_bytes;      /* and what they cannot */
    size_t limit_bytes;       /* the allocators refuse more */
    size_t callbacks_to_fail; /* counts down; the one that reaches 0 fails */
    size_t submits_to_fail;
    size_t patience;                   /* how many failed calls are made again */
    void (*in_callback)(struct rig *); /* as a finalizer might run there */
    void *context;
} rig;

/* Makes a call, a second time if the rig is patient, and says whether all is still well. */
#define ATTEMPT(self, call) \
    (rig_is_well(self) &&   \
     (rig_check((self), call) || (rig_forgives(self) && rig_check((self), call))))
#define DO(self, function, ...) ATTEMPT(self, ebb_device_##function((self)->memory, __VA_ARGS__))
#define SCHEDULE(self, function, ...) \
    ATTEMPT(self, ebb_sched_##function((self)->sched, __VA_ARGS__))

static inline ebb_range whole(const ebb_block *block) {
    return (ebb_range){block, 0, SIZE_MAX};
}

/* At most two. */
ebb_status hold_blocks(ebb_sched *sched, ebb_device_stream stream, uint64_t key,
                       ebb_block *const *blocks, size_t count, bool write, ebb_hold **hold);

/* With the rig's own kernel for the device. */
ebb_status announce(rig *self, ebb_adamw_task task, ebb_job **job);

static inline bool rig_is_well(const rig *self) {
    return self->error.status == EBB_OK;
}

static inline bool rig_check(rig *self, ebb_status status) {
    ebb_error_keep(&self->error, status);
    return rig_is_well(self);
}

static inline bool rig_forgives(rig *self) {
    if (self->patience > 0) {
        self->patience--;
        self->error.status = EBB_OK;
    }
    return rig_is_well(self);
}

/* The first sets up the device, and the second opens the memory on it. */
rig *rig_create(rig_options options);
bool rig_open(rig *self, rig_options options);

/* Destroys the memory, and returns the bytes of device memory that it never gave back. */
size_t rig_stop(rig *self);
void rig_destroy(rig *self);

/* Both at once, for a test in which nothing is to fail. */
rig *rig_start(rig_options options);
void rig_finish(rig *self);

/* As the framework would. The second keeps no failure. */
bool rig_synchronize(rig *self);
ebb_status rig_wait_for(rig *self, ebb_device_stream stream);

ebb_report rig_report(rig *self);

/* Its bytes are poison, or with a `seed` random. Never NULL. */
tensor *rig_tensor(rig *self, size_t count, ebb_dtype dtype, uint64_t seed);
bool rig_adopt(rig *self, tensor *subject, ebb_role role, uint64_t key);

/* The workload has no more use for it. */
void rig_let_go(rig *self, tensor *subject);

void rig_mix(rig *self, tensor *out, const tensor *a, const tensor *b, bool accumulate);

/* The checksum of all its bytes, through ebb_device_transfer(). */
uint32_t rig_read_checksum(rig *self, ebb_block *block, size_t size_bytes);

static inline size_t tensor_bytes(const tensor *subject) {
    return subject->view.count * ebb_dtype_bytes(subject->view.dtype);
}

/* A member of the report's roles, summed over all four. */
#define TOTAL(report, member)                                                         \
    ((report).roles[0].member + (report).roles[1].member + (report).roles[2].member + \
     (report).roles[3].member)

#endif
