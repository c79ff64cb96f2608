#include "job.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "io/stream.h"
#include "scratch.h"
#include "testing.h"

/* A failure loses nothing, so the same call can be made again. */
#define PERSIST(call)                                           \
    for (ebb_status failed; (failed = (call)) != EBB_OK;)       \
        if (!self->tries_again || !self->tries_again(failed)) { \
            return failed;                                      \
        }

typedef ebb_status array_visitor(job *self, size_t index, size_t array, ebb_stream *stream);

static ebb_ram *measured;

ebb_status __real_ebb_os_process_usage(const ebb_process *process, ebb_usage *usage);
ebb_status __wrap_ebb_os_process_usage(const ebb_process *process, ebb_usage *usage) {
    EBB_TRY(__real_ebb_os_process_usage(process, usage));
    usage->resident_bytes = measured->store.pages.held_bytes;
    usage->file_bytes = 0;
    return EBB_OK;
}

size_t __wrap_ebb_os_process_lag_bytes(const ebb_process *process) {
    (void)process;
    return 0;
}

static size_t weight_bytes(const job *self, size_t index) {
    return self->weight_counts[index] * sizeof(float);
}

/* As the allocator hook does. */
static void *allocate(job *self, size_t size_bytes) {
    void *address = ebb_ram_allocate(self->ram, size_bytes);
    if (!address) {
        assert_int_equal(posix_memalign(&address, EBB_SKEW_BYTES, size_bytes), 0);
    }
    return address;
}

static void give_back(job *self, void *address) {
    if (address && !ebb_ram_free(self->ram, address)) {
        free(address);
    }
}

static ebb_status begin(job *self, ebb_activity activity) {
    PERSIST(ebb_sched_begin(&self->ram->sched, NULL, activity, true));
    return EBB_OK;
}

static ebb_status hold(job *self, size_t index, size_t array, bool write) {
    ebb_range range = {self->layers[index].state[array], 0, weight_bytes(self, index)};
    PERSIST(ebb_sched_hold(&self->ram->sched, NULL, index, &range, 1, write, &self->holds[0]));
    return EBB_OK;
}

static void let_go(job *self) {
    for (size_t i = 0; i < 2; i++) {
        ebb_sched_notify(&self->ram->sched, EBB_END_HOLD, self->holds[i]);
        self->holds[i] = NULL;
    }
}

static void free_activation(job *self, job_layer *layer) {
    if (layer->owns_activation) {
        give_back(self, layer->activation);
    }
    layer->owns_activation = false;
}

static void forget_activation(job *self, job_layer *layer) {
    if (layer->saved) {
        ebb_sched_notify(&self->ram->sched, EBB_DROP_SAVED, layer->saved);
    }
    layer->saved = NULL;
    free_activation(self, layer);
}

static void drop_update(job *self, job_layer *layer) {
    if (layer->update) {
        ebb_sched_notify(&self->ram->sched, EBB_DROP_JOB, layer->update);
    }
    layer->update = NULL;
}

static void clear_step(job *self) {
    let_go(self);
    for (size_t index = 0; index < self->layer_count; index++) {
        job_layer *layer = &self->layers[index];
        forget_activation(self, layer);
        drop_update(self, layer);
        give_back(self, layer->gradient);
        layer->gradient = NULL;
    }
}

static void fill_weights(float *weights, size_t count, size_t index) {
    for (size_t i = 0; i < count; i++) {
        weights[i] = (float)((i + index) % 97) / 50;
    }
}

/* Every other layer's weights come from outside the pool, as from a checkpoint. */
static ebb_status build_layer(job *self, size_t index) {
    float **state = self->layers[index].state;
    size_t size_bytes = weight_bytes(self, index);
    ebb_identity identity = {EBB_ROLE_PARAMETER, index};
    void *made = NULL;
    if (index % 2) {
        assert_int_equal(posix_memalign(&made, EBB_SKEW_BYTES, size_bytes), 0);
        state[0] = made;
        fill_weights(state[0], self->weight_counts[index], index);
        PERSIST(ebb_ram_make(self->ram, size_bytes, state[0], &identity, &made));
        free(state[0]);
        state[0] = made;
    } else {
        state[0] = allocate(self, size_bytes);
        fill_weights(state[0], self->weight_counts[index], index);
        (void)ebb_ram_declare(self->ram, state[0], identity);
    }
    for (size_t array = 1; array < JOB_STATE_ARRAYS; array++) {
        identity = (ebb_identity){EBB_ROLE_OPTIMIZER, JOB_STATE_ARRAYS * index + array};
        PERSIST(ebb_ram_make(self->ram, size_bytes, NULL, &identity, &made));
        state[array] = made;
    }
    PERSIST(ebb_ram_vacate(self->ram, 0));
    return EBB_OK;
}

ebb_status job_open(job *self) {
    PERSIST(ebb_ram_create(&self->ram));
    measured = self->ram;
    PERSIST(ebb_ram_open(self->ram, &self->options));
    if (self->chunk_bytes) {
        self->ram->sched.slice_bytes = self->ram->store.chunk_bytes = self->chunk_bytes;
    }
    for (size_t index = 0; index < self->layer_count; index++) {
        EBB_TRY(build_layer(self, index));
    }
    return EBB_OK;
}

static ebb_status each_array(job *self, array_visitor *visit, ebb_stream *stream) {
    for (size_t index = 0; index < self->layer_count; index++) {
        for (size_t array = 0; array < JOB_STATE_ARRAYS; array++) {
            ebb_status status = visit(self, index, array, stream);
            let_go(self);
            EBB_TRY(status);
        }
    }
    return EBB_OK;
}

static ebb_status discard_array(job *self, size_t index, size_t array, ebb_stream *unused) {
    (void)unused;
    ebb_range range = {self->layers[index].state[array], 0, SIZE_MAX};
    PERSIST(ebb_ram_discard(self->ram, range));
    return EBB_OK;
}

static ebb_status reset_array(job *self, size_t index, size_t array, ebb_stream *unused) {
    (void)unused;
    EBB_TRY(hold(self, index, array, true));
    float *values = self->layers[index].state[array];
    if (array == 0) {
        fill_weights(values, self->weight_counts[index], index);
    } else {
        memset(values, 0, weight_bytes(self, index));
    }
    return EBB_OK;
}

ebb_status job_reset(job *self) {
    clear_step(self);
    self->steps = 0;
    EBB_TRY(begin(self, EBB_IDLE));
    EBB_TRY(each_array(self, discard_array, NULL));
    return each_array(self, reset_array, NULL);
}

static size_t next_activation_bytes(job *self) {
    const size_t least_bytes = 40000;
    if (!self->shape_seed) {
        return self->activation_bytes;
    }
    return least_bytes +
           random_below(&self->shape_seed, (uint32_t)(self->activation_bytes - least_bytes));
}

ebb_status job_forward(job *self) {
    EBB_TRY(begin(self, EBB_FORWARD));
    for (size_t index = 0; index < self->layer_count; index++) {
        job_layer *layer = &self->layers[index];
        EBB_TRY(hold(self, index, 0, false));
        layer->activation_bytes = next_activation_bytes(self);
        layer->activation = allocate(self, layer->activation_bytes);
        layer->owns_activation = true;
        fill_pattern(layer->activation, layer->activation_bytes, self->steps << 8 | index);
        ebb_range range = {layer->activation, 0, layer->activation_bytes};
        PERSIST(ebb_sched_save(&self->ram->sched, NULL, range, false, index, &layer->saved));
        let_go(self);
        if (layer->saved) {
            free_activation(self, layer);
        }
    }
    return begin(self, EBB_AWAITING_BACKWARD);
}

/* The small chunks of a test are no whole tiles of the norm. */
static bool is_summed_by_chunk(const job *self, size_t index) {
    return !self->chunk_bytes || weight_bytes(self, index) <= self->chunk_bytes;
}

ebb_status job_backward(job *self) {
    EBB_TRY(begin(self, EBB_BACKWARD));
    for (size_t index = self->layer_count; index-- > 0;) {
        job_layer *layer = &self->layers[index];
        size_t count = self->weight_counts[index];
        if (layer->saved) {
            PERSIST(ebb_sched_restore(&self->ram->sched, NULL, layer->saved, &self->holds[1]));
        }
        EBB_TRY(hold(self, index, 0, false));
        assert_true(
            has_pattern(layer->activation, layer->activation_bytes, self->steps << 8 | index));
        layer->gradient = allocate(self, weight_bytes(self, index));
        for (size_t i = 0; i < count; i++) {
            layer->gradient[i] = layer->state[0][count - 1 - i] - 1;
        }
        let_go(self);
        forget_activation(self, layer);
        count = is_summed_by_chunk(self, index) ? count : 0;
        PERSIST(ebb_ram_gradient_ready(self->ram, layer->gradient, index, EBB_F32, count));
    }
    return begin(self, EBB_IDLE);
}

static ebb_status add_squares(job *self, double *squares) {
    for (size_t index = 0; index < self->layer_count; index++) {
        ebb_range range = {self->layers[index].gradient, 0, weight_bytes(self, index)};
        double sum = 0;
        PERSIST(ebb_ram_sum_squares(self->ram, range, EBB_F32, &sum));
        *squares += sum;
    }
    return EBB_OK;
}

static ebb_status update(job *self, double scale) {
    for (size_t index = 0; index < self->layer_count; index++) {
        job_layer *layer = &self->layers[index];
        ebb_adamw_task task = {
            .key = index,
            .options = {sizeof task.options, 0.1, 0.9, 0.99, 1e-8, 0.01, scale, self->steps + 1, 0},
            .count = self->weight_counts[index],
            .arrays = {{.storage = layer->state[0]},
                       {.storage = layer->gradient},
                       {.storage = layer->state[1]},
                       {.storage = layer->state[2]}}};
        PERSIST(ebb_adamw_announce(&self->ram->sched, &task, &layer->update));
    }
    EBB_TRY(begin(self, EBB_UPDATING));
    for (size_t index = 0; index < self->layer_count; index++) {
        PERSIST(ebb_sched_run(&self->ram->sched, NULL, self->layers[index].update));
        drop_update(self, &self->layers[index]);
    }
    self->steps++;
    return EBB_OK;
}

static ebb_status end_step(job *self) {
    PERSIST(ebb_sched_end_step(&self->ram->sched, NULL));
    return EBB_OK;
}

ebb_status job_step(job *self) {
    double squares = 0;
    EBB_TRY(job_forward(self));
    EBB_TRY(job_backward(self));
    EBB_TRY(add_squares(self, &squares));
    EBB_TRY(update(self, 1e4 / squares));
    ebb_status status = end_step(self);
    clear_step(self);
    return status;
}

static ebb_status write_array(job *self, size_t index, size_t array, ebb_stream *stream) {
    EBB_TRY(hold(self, index, array, false));
    return ebb_stream_move(stream, true, self->layers[index].state[array],
                           weight_bytes(self, index));
}

static ebb_status read_array(job *self, size_t index, size_t array, ebb_stream *stream) {
    EBB_TRY(hold(self, index, array, true));
    return ebb_stream_move(stream, false, self->layers[index].state[array],
                           weight_bytes(self, index));
}

static size_t state_bytes(const job *self) {
    size_t size_bytes = 0;
    for (size_t index = 0; index < self->layer_count; index++) {
        size_bytes += JOB_STATE_ARRAYS * weight_bytes(self, index);
    }
    return size_bytes;
}

static ebb_status save_once(job *self, const char *path) {
    ebb_stream *stream = NULL;
    (void)unlink(path);
    EBB_TRY(ebb_stream_open(path, state_bytes(self), true, &stream));
    ebb_status status = each_array(self, write_array, stream);
    if (status == EBB_OK) {
        self->saved_crc32c = ebb_stream_take_crc32c(stream);
        status = ebb_stream_finish(stream);
    }
    ebb_stream_close(stream);
    return status;
}

static ebb_status load_once(job *self, const char *path) {
    ebb_stream *stream = NULL;
    EBB_TRY(each_array(self, discard_array, NULL));
    EBB_TRY(ebb_stream_open(path, state_bytes(self), false, &stream));
    ebb_status status = each_array(self, read_array, stream);
    if (status == EBB_OK && ebb_stream_take_crc32c(stream) != self->saved_crc32c) {
        status = ebb_fail(EBB_CORRUPT, "'%s' does not match its checksum", path);
    }
    ebb_stream_close(stream);
    return status;
}

ebb_status job_save(job *self, const char *path) {
    PERSIST(save_once(self, path));
    return EBB_OK;
}

ebb_status job_load(job *self, const char *path) {
    PERSIST(load_once(self, path));
    return EBB_OK;
}

uint32_t job_digest(const job *self) {
    uint32_t digest = 0;
    for (size_t index = 0; index < self->layer_count; index++) {
        for (size_t array = 0; array < JOB_STATE_ARRAYS; array++) {
            digest =
                ebb_crc32c(digest, self->layers[index].state[array], weight_bytes(self, index));
        }
    }
    return digest;
}

bool job_is_damaged(const job *self) {
    bool damaged = false;
    for (size_t index = 0; index < self->layer_count; index++) {
        for (size_t array = 0; array < JOB_STATE_ARRAYS; array++) {
            damaged |= ebb_ram_is_damaged(self->ram, self->layers[index].state[array]);
        }
    }
    return damaged;
}

void job_destroy(job *self) {
    clear_step(self);
    for (size_t index = 0; index < self->layer_count; index++) {
        for (size_t array = 0; array < JOB_STATE_ARRAYS; array++) {
            give_back(self, self->layers[index].state[array]);
        }
    }
    assert_null(self->ram->store.blocks.first);
    assert_int_equal(self->ram->store.pages.held_bytes, 0);
    assert_int_equal(self->ram->store.pages.run_count, 0);
    ebb_ram_destroy(self->ram);
}
