#include "rig.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "ram/scratch.h"

size_t thinning(void) {
#ifdef SANITIZED
    return 5;
#else
    return tested_vendor() == CUDA || getenv("STANDIN_WHOLE_SERIES") ? 1 : 5;
#endif
}

static ebb_device_address take(rig *self, size_t size_bytes) {
    allocator *own = &self->allocators[self->stream == self->allocators[1].stream];
    ebb_device_address address =
        self->used_bytes + size_bytes <= self->limit_bytes ? allocator_take(own, size_bytes) : 0;
    self->used_bytes += address ? size_bytes : 0;
    self->recent_peak_bytes = ebb_max(self->recent_peak_bytes, self->used_bytes);
    self->peak_bytes = ebb_max(self->peak_bytes, self->used_bytes);
    return address;
}

static void give(rig *self, ebb_device_address address) {
    size_t size_bytes = allocator_give(&self->allocators[0], address) +
                        allocator_give(&self->allocators[1], address);
    assert_true(size_bytes > 0);
    self->used_bytes -= size_bytes;
}

static void free_memory(rig *self, tensor *subject) {
    if (subject->view.address) {
        give(self, subject->view.address);
        subject->view.address = 0;
    }
}

static ebb_status begin_callback(rig *self) {
    if (self->in_callback) {
        self->in_callback(self);
    }
    if (self->callbacks_to_fail > 0 && --self->callbacks_to_fail == 0) {
        return ebb_fail(EBB_IO, "the callback raised");
    }
    return EBB_OK;
}

static ebb_status obtain(void *context, void *owner, size_t size_bytes,
                         ebb_device_address *address) {
    EBB_TRY(begin_callback(context));
    assert_true(!owner || !((tensor *)owner)->view.address);
    *address = take(context, size_bytes);
    if (!*address) {
        return ebb_out_of_memory("a device tensor");
    }
    return EBB_OK;
}

static ebb_status arrive(void *context, void *owner, ebb_device_address address) {
    EBB_TRY(begin_callback(context));
    ((tensor *)owner)->view.address = address;
    return EBB_OK;
}

static ebb_status give_back(void *context, void *owner, ebb_device_address address) {
    EBB_TRY(begin_callback(context));
    if (owner) {
        ((tensor *)owner)->view.address = 0;
    }
    give(context, address);
    return EBB_OK;
}

static void disown(void *context, void *owner) {
    tensor *subject = owner;
    assert_true(subject->adopted);
    subject->adopted = false;
    if (!subject->kept) {
        free_memory(context, subject);
    }
}

static ebb_status usage(void *context, ebb_device_usage *found) {
    rig *self = context;
    EBB_TRY(begin_callback(self));
    size_t reserved_bytes = self->used_bytes + self->cached_bytes + self->wasted_bytes;
    *found = (ebb_device_usage){self->used_bytes, self->recent_peak_bytes, reserved_bytes,
                                reserved_bytes, 0};
    self->recent_peak_bytes = self->used_bytes;
    return EBB_OK;
}

static ebb_status reserve(void *context, size_t size_bytes, size_t limit_bytes) {
    rig *self = context;
    EBB_TRY(begin_callback(self));
    size_t least_bytes = self->used_bytes + self->wasted_bytes + size_bytes;
    if (least_bytes + self->cached_bytes > limit_bytes) {
        self->cached_bytes = 0;
    }
    return least_bytes <= limit_bytes ? EBB_OK : ebb_out_of_memory("the cache");
}

static ebb_status update(const ebb_slice *batch) {
    rig *self = ((const ebb_adamw_task *)batch->context)->launcher;
    EBB_TRY(begin_callback(self));
    for (const ebb_slice *slice = batch; slice; slice = slice->next) {
        launch_update(self->stream, slice->context, slice);
    }
    return EBB_OK;
}

ebb_status announce(rig *self, ebb_adamw_task task, ebb_job **job) {
    task.launch = update;
    task.launcher = self;
    return ebb_adamw_announce(self->sched, &task, job);
}

ebb_status hold_blocks(ebb_sched *sched, ebb_device_stream stream, uint64_t key,
                       ebb_block *const *blocks, size_t count, bool write, ebb_hold **hold) {
    ebb_range ranges[] = {whole(count > 0 ? blocks[0] : NULL), whole(count > 1 ? blocks[1] : NULL)};
    return ebb_sched_hold(sched, stream, key, ranges, count, write, hold);
}

static ebb_status sum_squares(void *context, void *owner, ebb_device_stream stream) {
    tensor *gradient = owner;
    EBB_TRY(begin_callback(context));
    assert_true(gradient->view.address);
    launch_sum_squares(stream, gradient->view, &gradient->squares);
    return EBB_OK;
}

static ebb_status submit(void *context) {
    rig *self = context;
    if (self->submits_to_fail > 0 && --self->submits_to_fail == 0) {
        return ebb_fail(EBB_IO, "the queue has failed");
    }
    standin_submit();
    return EBB_OK;
}

ebb_status rig_wait_for(rig *self, ebb_device_stream stream) {
    standin_submit();
    return CALL(self->device, stream_synchronize, stream);
}

rig *rig_create(rig_options options) {
    rig *self = calloc(1, sizeof *self);
    assert_non_null(self);
    host = (host_side){0};
    options.standin.queues_on_host = tested_vendor() == ACL;
    self->device = open_standin(options.standin);
    self->limit_bytes = SIZE_MAX;
    self->policy = (ebb_policy){options.mode, EBB_PLANNED, EBB_PLANNED, 4 * EBB_KIB};
    /* The first is the default stream, as in most programs. */
    assert_ok(CALL(self->device, stream_create, &self->allocators[1].stream));
    for (size_t i = 0; i < 2; i++) {
        allocation *arena = &self->allocators[i].arena;
        size_t size_bytes = options.arena_bytes ? options.arena_bytes : 4 * EBB_MIB;
        arena->size_bytes = i == 0 ? size_bytes : 4 * SEGMENT_BYTES;
        assert_ok(CALL(self->device, memory_allocate, arena->size_bytes, &arena->address));
    }
    return self;
}

bool rig_open(rig *self, rig_options options) {
    ebb_device_options opening = {
        .driver = self->device,
        .callbacks = {self, obtain, arrive, give_back, disown, usage, reserve, sum_squares,
                      tested_vendor() == ACL ? submit : NULL},
        .device_bytes = options.device_bytes ? options.device_bytes : AMPLE_BYTES,
        .margin_bytes = options.margin_bytes,
        .page_bytes = options.page_bytes,
        .host = options.host,
        .pinned_bytes = options.pinned_bytes,
        .segment_bytes = SEGMENT_BYTES,
        .disk = scratch_disk()};
    static const char *const IN_MEMORY = "/dev/shm";
    opening.disk.threads = 1;
    if (options.real_disk) {
        opening.disk.engine = EBB_ENGINE_AUTO;
    } else if (access(IN_MEMORY, W_OK) == 0) {
        opening.disk.folders = &IN_MEMORY;
    }
    (void)rig_check(self, ebb_device_open(&opening, &self->memory));
    self->sched = ebb_device_sched(self->memory);
    return SCHEDULE(self, set_policy, self->policy);
}

size_t rig_stop(rig *self) {
    ebb_device_destroy(self->memory);
    self->memory = NULL;
    for (ebb_link *link = self->tensors.first; link; link = link->next) {
        tensor *subject = EBB_ITEM(link, tensor, link);
        assert_false(subject->adopted);
        free_memory(self, subject);
    }
    return self->used_bytes;
}

void rig_destroy(rig *self) {
    for (size_t i = 0; i < 2; i++) {
        assert_ok(rig_wait_for(self, self->allocators[i].stream));
    }
    for (size_t i = 0; i < 2; i++) {
        assert_ok(CALL(self->device, memory_free, self->allocators[i].arena.address));
    }
    assert_ok(CALL(self->device, stream_destroy, self->allocators[1].stream));
    assert_ok(self->device->table->close(self->device));
    for (ebb_link *link = self->tensors.first, *next = NULL; link; link = next) {
        next = link->next;
        free(EBB_ITEM(link, tensor, link));
    }
    free(self);
}

rig *rig_start(rig_options options) {
    rig *self = rig_create(options);
    (void)rig_open(self, options);
    assert_ok(ebb_error_raise(&self->error));
    return self;
}

void rig_finish(rig *self) {
    assert_ok(ebb_error_raise(&self->error));
    assert_int_equal(rig_stop(self), 0);
    rig_destroy(self);
    assert_no_violation();
    standin_counts left = counts_now();
    assert_int_equal(left.pinned_bytes + left.streams + left.events + host.mapped_bytes, 0);
}

bool rig_synchronize(rig *self) {
    if (rig_is_well(self)) {
        self->own_wait_failed = !rig_check(self, rig_wait_for(self, self->stream));
    }
    return rig_is_well(self);
}

ebb_report rig_report(rig *self) {
    ebb_report report = {0};
    if (self->memory) {
        ebb_sched_report(self->sched, &report);
    }
    return report;
}

tensor *rig_tensor(rig *self, size_t count, ebb_dtype dtype, uint64_t seed) {
    tensor *made = malloc(sizeof *made);
    assert_non_null(made);
    *made = (tensor){.view = {0, count, dtype}, .kept = true};
    ebb_list_append(&self->tensors, &made->link);
    if (rig_is_well(self)) {
        made->view.address = take(self, tensor_bytes(made));
        assert_true(made->view.address);
    }
    if (made->view.address && seed) {
        launch_random(self->stream, made->view, seed);
    }
    return made;
}

bool rig_adopt(rig *self, tensor *subject, ebb_role role, uint64_t key) {
    if (!subject->adopted) {
        ebb_device_storage storage = {subject, subject->view.address, tensor_bytes(subject), false};
        subject->adopted =
            DO(self, adopt, self->stream, storage, (ebb_identity){role, key}, &subject->block);
    }
    return rig_is_well(self);
}

void rig_let_go(rig *self, tensor *subject) {
    ebb_block *block = subject->block;
    subject->kept = false;
    subject->block = NULL;
    if (subject->adopted) {
        ebb_sched_notify(self->sched, EBB_DROP_BLOCK, block);
    } else {
        free_memory(self, subject);
    }
}

void rig_mix(rig *self, tensor *out, const tensor *a, const tensor *b, bool accumulate) {
    if (rig_is_well(self)) {
        assert_true(out->view.address && a->view.address && b->view.address);
        launch_mix(self->stream, out->view, a->view, b->view, accumulate);
    }
}

uint32_t rig_read_checksum(rig *self, ebb_block *block, size_t size_bytes) {
    char part[SEGMENT_BYTES * 5 / 2];
    uint32_t checksum = 0;
    for (size_t at = 0; at < size_bytes; at += sizeof part) {
        size_t part_bytes = ebb_min(sizeof part, size_bytes - at);
        if (DO(self, transfer, self->stream, block, at, part_bytes, part, false)) {
            checksum = ebb_crc32c(checksum, part, part_bytes);
        }
    }
    return checksum;
}
