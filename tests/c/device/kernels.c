#include "kernels.h"

#include <stdlib.h>

#include "base/crc32c.h"
#include "base/half.h"
#include "base/numbers.h"
#include "host_side.h"
#include "opened.h"

/* In simulated time, a tensor takes about as long to move as to compute. */
enum {
    LINK_BYTES_PER_NS = 10,
    ELEMENTS_PER_NS = 2
};

/* Each job frees itself. */
typedef struct job {
    view views[EBB_ARRAY_COUNT];
    uint64_t seed;
    bool accumulate;
    void *result;
    ebb_adamw_task task;
} job;

static size_t bytes_of(view in) {
    return in.count * ebb_dtype_bytes(in.dtype);
}

static void *resolve(view in) {
    return standin_resolve(in.address, bytes_of(in));
}

static void *resolve_if_any(view in) {
    return in.address ? resolve(in) : NULL;
}

/* Bit i of `written` says that view i is written. */
static void launch(ebb_device_stream stream, void (*run)(void *), job given, unsigned written) {
    standin_access accesses[EBB_ARRAY_COUNT];
    for (size_t i = 0; i < EBB_ARRAY_COUNT; i++) {
        view in = given.views[i];
        accesses[i] = (standin_access){in.address, in.address ? bytes_of(in) : 0, written >> i & 1};
    }
    job *copy = malloc(sizeof *copy);
    assert_non_null(copy);
    standin_launch(stream, run, memcpy(copy, &given, sizeof given), accesses, EBB_ARRAY_COUNT);
}

static void run_poison(void *argument) {
    const job *self = argument;
    memset(resolve(self->views[0]), STANDIN_POISON, bytes_of(self->views[0]));
    free(argument);
}

void launch_poison(ebb_device_stream stream, ebb_device_address address, size_t size_bytes) {
    launch(stream, run_poison, (job){.views = {{address, size_bytes / 2, EBB_BF16}}}, 1);
}

static void run_random(void *argument) {
    job *self = argument;
    void *out = resolve(self->views[0]);
    for (size_t i = 0; i < self->views[0].count; i++) {
        float value = (float)random_below(&self->seed, 2001) / 1000 - 1;
        ebb_store_from_f32(out, self->views[0].dtype, i, value);
    }
    free(argument);
}

void launch_random(ebb_device_stream stream, view out, uint64_t seed) {
    launch(stream, run_random, (job){.views = {out}, .seed = seed}, 1);
}

static void run_mix(void *argument) {
    const job *self = argument;
    const view *views = self->views;
    void *at[] = {resolve(views[0]), resolve(views[1]), resolve(views[2])};
    size_t count = ebb_max(views[0].count, ebb_max(views[1].count, views[2].count));
    float share = 0.7F / (float)ebb_divide_up(count, views[0].count);
    size_t index[3] = {0};
    for (size_t i = 0; i < count; i++) {
        bool adds = self->accumulate || i >= views[0].count;
        float value = (adds ? ebb_load_as_f32(at[0], views[0].dtype, index[0]) : 0) +
                      share * (ebb_load_as_f32(at[1], views[1].dtype, index[1]) -
                               ebb_load_as_f32(at[2], views[2].dtype, index[2]));
        ebb_store_from_f32(at[0], views[0].dtype, index[0], value);
        for (size_t n = 0; n < 3; n++) {
            index[n] = index[n] + 1 < views[n].count ? index[n] + 1 : 0;
        }
    }
    free(argument);
}

void launch_mix(ebb_device_stream stream, view out, view a, view b, bool accumulate) {
    standin_busy(stream, (out.count + a.count + b.count) / ELEMENTS_PER_NS);
    launch(stream, run_mix, (job){.views = {out, a, b}, .accumulate = accumulate}, 1);
}

static void run_sum_squares(void *argument) {
    const job *self = argument;
    const void *in = resolve(self->views[0]);
    double sum = 0;
    for (size_t i = 0; i < self->views[0].count; i++) {
        double value = ebb_load_as_f32(in, self->views[0].dtype, i);
        sum += value * value;
    }
    *(double *)self->result = sum;
    free(argument);
}

void launch_sum_squares(ebb_device_stream stream, view in, double *sum) {
    launch(stream, run_sum_squares, (job){.views = {in}, .result = sum}, 0);
}

static void run_checksum(void *argument) {
    const job *self = argument;
    *(uint32_t *)self->result = ebb_crc32c(0, resolve(self->views[0]), bytes_of(self->views[0]));
    free(argument);
}

void launch_checksum(ebb_device_stream stream, view in, uint32_t *checksum) {
    launch(stream, run_checksum, (job){.views = {in}, .result = checksum}, 0);
}

/* The host's own kernel, so that all three modes must give the same bits. */
static void run_update(void *argument) {
    const job *self = argument;
    ebb_adamw_arrays arrays = {.struct_size = sizeof arrays,
                               .count = self->views[0].count,
                               .dtype = self->task.dtype,
                               .gradient_dtype = self->task.gradient_dtype,
                               .parameter = resolve(self->views[EBB_ARRAY_PARAMETER]),
                               .gradient = resolve(self->views[EBB_ARRAY_GRADIENT]),
                               .exp_avg = resolve(self->views[EBB_ARRAY_EXP_AVG]),
                               .exp_avg_sq = resolve(self->views[EBB_ARRAY_EXP_AVG_SQ]),
                               .max_exp_avg_sq =
                                   resolve_if_any(self->views[EBB_ARRAY_MAX_EXP_AVG_SQ]),
                               .master = resolve_if_any(self->views[EBB_ARRAY_MASTER])};
    (void)__real_ebb_adamw_update(&self->task.options, &arrays);
    free(argument);
}

void launch_update(ebb_device_stream stream, const ebb_adamw_task *task, const ebb_slice *slice) {
    job update = {.task = *task};
    const ebb_dtype dtypes[EBB_ARRAY_COUNT] = {task->dtype, task->gradient_dtype};
    for (size_t i = 0; i <= EBB_ARRAY_MASTER; i++) {
        update.views[i] = (view){(uintptr_t)slice->at[i], slice->count, dtypes[i]};
        standin_busy(stream,
                     slice->in_host_memory[i] ? bytes_of(update.views[i]) / LINK_BYTES_PER_NS : 0);
    }
    launch(stream, run_update, update, ~(1U << EBB_ARRAY_GRADIENT));
}
