#include "training.h"

#include <math.h>
#include <pthread.h>

enum {
    BIAS_COUNT = 100,
    LOGITS_PER_TOKEN = 2,
    LOSS_KEY = 1000,
    GRADIENT_KEY = 2000
};

static size_t parameter_count(const training *self) {
    return 2 * self->recipe.layers;
}

void training_start(training *self, rig *device, recipe chosen) {
    *self = (training){.rig = device, .recipe = chosen};
    for (size_t i = 0; i < parameter_count(self); i++) {
        size_t layer = i / 2;
        size_t count = i % 2 ? BIAS_COUNT : chosen.width + layer % 3 * (chosen.width / 4 + 1);
        tensor *value = rig_tensor(device, count, layer % 2 ? EBB_BF16 : EBB_F32, i + 1);
        self->parameters[i].value = value;
        (void)(rig_adopt(device, value, EBB_ROLE_PARAMETER, i) &&
               DO(device, make_room, device->stream, 0));
    }
}

static void run_update(training *self, parameter *trained) {
    rig *device = self->rig;
    if (trained->update && SCHEDULE(device, run, device->stream, trained->update)) {
        ebb_sched_notify(device->sched, EBB_DROP_JOB, trained->update);
        trained->update = NULL;
    }
}

static void point(rig *device, uint64_t key) {
    ebb_hold *none = NULL;
    (void)ATTEMPT(device, hold_blocks(device->sched, device->stream, key, NULL, 0, false, &none));
}

static void save(training *self, tensor *subject, size_t layer, ebb_saved **saved) {
    rig *device = self->rig;
    (void)(rig_adopt(device, subject, EBB_ROLE_ACTIVATION, 0) &&
           SCHEDULE(device, save, device->stream, whole(subject->block), self->recipe.offloads,
                    layer, saved));
}

static void forward_layer(training *self, size_t layer, bool saves) {
    rig *device = self->rig;
    parameter *weight = &self->parameters[2 * layer];
    parameter *bias = weight + 1;
    struct kept *kept = &self->kept[layer];
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every layer has its parameters */
    ebb_block *blocks[] = {weight->value->block, bias->value->block};
    ebb_hold *hold = NULL;
    run_update(self, weight);
    run_update(self, bias);
    (void)ATTEMPT(device,
                  hold_blocks(device->sched, device->stream, layer, blocks, 2, false, &hold));
    kept->input = self->flow;
    kept->hidden = rig_tensor(device, self->recipe.tokens * 3 / 2, EBB_F32, 0);
    if (saves) {
        /* The hidden tensor is saved before it is filled, and other points come between. */
        save(self, kept->hidden, layer, &kept->saved[1]);
        save(self, kept->input, layer, &kept->saved[0]);
        save(self, weight->value, layer, &kept->saved[2]);
    }
    rig_mix(device, kept->hidden, kept->input, weight->value, false);
    self->flow = rig_tensor(device, self->recipe.tokens, EBB_F32, 0);
    rig_mix(device, self->flow, kept->hidden, bias->value, false);
    rig_let_go(device, kept->input);
    rig_let_go(device, kept->hidden);
    ebb_sched_notify(device->sched, EBB_END_HOLD, hold);
}

static void forward(training *self, uint64_t seed, bool saves) {
    rig *device = self->rig;
    (void)SCHEDULE(device, begin, device->stream, saves ? EBB_FORWARD : EBB_EVALUATING, false);
    self->flow = rig_tensor(device, self->recipe.tokens, EBB_F32, seed);
    for (size_t layer = 0; layer < self->recipe.layers; layer++) {
        forward_layer(self, layer, saves);
    }
    point(device, LOSS_KEY);
    tensor *logits = rig_tensor(device, self->recipe.tokens * LOGITS_PER_TOKEN, EBB_F32, seed + 1);
    rig_mix(device, self->flow, logits, self->parameters[1].value, true);
    if (rig_is_well(device)) {
        launch_checksum(device->stream, self->flow->view, &self->outcome.losses[self->step]);
    }
    rig_let_go(device, logits);
    (void)SCHEDULE(device, begin, device->stream, saves ? EBB_AWAITING_BACKWARD : EBB_IDLE, false);
}

void training_evaluate(training *self) {
    forward(self, 77, false);
    rig_let_go(self->rig, self->flow);
}

static void add_gradient(training *self, size_t index, const tensor *input) {
    rig *device = self->rig;
    parameter *trained = &self->parameters[index];
    if (self->recipe.freezes && index % 2 == 0) {
        return;
    }
    if (trained->gradient) {
        ebb_hold *hold = NULL;
        (void)ATTEMPT(device, hold_blocks(device->sched, device->stream, GRADIENT_KEY + index,
                                          &trained->gradient->block, 1, true, &hold));
        rig_mix(device, trained->gradient, self->flow, input, true);
        ebb_sched_notify(device->sched, EBB_END_HOLD, hold);
        return;
    }
    view shape = trained->value->view;
    trained->gradient = rig_tensor(device, shape.count, shape.dtype, 0);
    rig_mix(device, trained->gradient, self->flow, input, false);
    (void)rig_adopt(device, trained->gradient, EBB_ROLE_GRADIENT, index);
    point(device, GRADIENT_KEY + index);
}

static void backward_layer(training *self, size_t layer) {
    rig *device = self->rig;
    struct kept *kept = &self->kept[layer];
    ebb_hold *holds[3] = {0};
    for (size_t i = 0; i < 3; i++) {
        (void)SCHEDULE(device, restore, device->stream, kept->saved[i], &holds[i]);
    }
    add_gradient(self, 2 * layer + 1, kept->hidden);
    add_gradient(self, 2 * layer, kept->input);
    tensor *earlier = rig_tensor(device, self->recipe.tokens, EBB_F32, 0);
    rig_mix(device, earlier, self->flow, self->parameters[2 * layer].value, false);
    rig_let_go(device, self->flow);
    self->flow = earlier;
    for (size_t i = 0; i < 3; i++) {
        ebb_sched_notify(device->sched, EBB_END_HOLD, holds[i]);
        ebb_sched_notify(device->sched, EBB_DROP_SAVED, kept->saved[i]);
        kept->saved[i] = NULL;
    }
}

static void *backward(void *argument) {
    training *self = argument;
    rig *device = self->rig;
    (void)SCHEDULE(device, begin, device->stream, EBB_BACKWARD, false);
    for (size_t layer = self->recipe.layers; layer-- > 0;) {
        backward_layer(self, layer);
    }
    rig_let_go(device, self->flow);
    (void)SCHEDULE(device, begin, device->stream, EBB_IDLE, false);
    return NULL;
}

static double clipping_scale(training *self) {
    rig *device = self->rig;
    for (size_t i = 0; i < parameter_count(self); i++) {
        const tensor *gradient = self->parameters[i].gradient;
        (void)(gradient && DO(device, sum_squares, device->stream, gradient->block));
    }
    if (!rig_synchronize(device)) {
        return 1;
    }
    double squares = 0;
    for (size_t i = 0; i < parameter_count(self); i++) {
        squares += self->parameters[i].gradient ? self->parameters[i].gradient->squares : 0;
    }
    self->outcome.norms[self->step] = sqrt(squares);
    return squares > 1 ? 1 / sqrt(squares) : 1;
}

static bool has_array(const training *self, size_t index, ebb_adamw_array array) {
    bool is_amsgrad = index == 0;
    bool has_master = self->parameters[index].value->view.dtype != EBB_F32;
    return array == EBB_ARRAY_MAX_EXP_AVG_SQ ? is_amsgrad : array != EBB_ARRAY_MASTER || has_master;
}

static void announce_update(training *self, size_t index, double scale) {
    rig *device = self->rig;
    parameter *trained = &self->parameters[index];
    view shape = trained->value->view;
    ebb_adamw_task task = {
        .key = index,
        .options = {sizeof task.options, 0.01, 0.9, 0.99, 1e-8, 0.1, scale, self->step + 1, 0},
        .dtype = shape.dtype,
        .gradient_dtype = shape.dtype,
        .count = shape.count,
        .arrays = {{trained->value->block}, {trained->gradient->block}}};
    for (ebb_adamw_array array = EBB_ARRAY_EXP_AVG; array <= EBB_ARRAY_MASTER; array++) {
        if (!trained->state[array] && has_array(self, index, array)) {
            (void)DO(device, make_state, 4 * shape.count, array != EBB_ARRAY_MASTER,
                     &trained->state[array]);
        }
        task.arrays[array].storage = trained->state[array];
    }
    (void)ATTEMPT(device, announce(device, task, &trained->update));
    rig_let_go(device, trained->gradient);
    trained->gradient = NULL;
}

static void run_updates(training *self, ebb_activity activity) {
    (void)SCHEDULE(self->rig, begin, self->rig->stream, activity, false);
    for (size_t i = 0; i < parameter_count(self); i++) {
        run_update(self, &self->parameters[i]);
    }
}

void training_step(training *self) {
    for (size_t batch = 0; batch < self->recipe.micro_batches; batch++) {
        forward(self, 100 * (self->step + 1) + 2 * batch, true);
        pthread_t thread;
        if (self->recipe.threaded) {
            assert_int_equal(pthread_create(&thread, NULL, backward, self), 0);
            pthread_join(thread, NULL);
        } else {
            (void)backward(self);
        }
    }
    double scale = self->recipe.clips ? clipping_scale(self) : 1;
    for (size_t i = 0; i < parameter_count(self); i++) {
        if (self->parameters[i].gradient) {
            announce_update(self, i, scale);
        }
    }
    if (!self->recipe.overlaps) {
        run_updates(self, EBB_UPDATING);
    }
    (void)SCHEDULE(self->rig, end_step, self->rig->stream);
    self->step++;
}

void training_finish(training *self) {
    rig *device = self->rig;
    run_updates(self, EBB_EVALUATING);
    (void)SCHEDULE(device, begin, device->stream, EBB_IDLE, false);
    for (size_t i = 0; i < parameter_count(self); i++) {
        const parameter *trained = &self->parameters[i];
        uint32_t *checksums = self->outcome.checksums[i];
        checksums[0] =
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every parameter has a value */
            rig_read_checksum(device, trained->value->block, tensor_bytes(trained->value));
        for (ebb_adamw_array array = EBB_ARRAY_EXP_AVG; array <= EBB_ARRAY_MASTER; array++) {
            size_t size_bytes = trained->state[array] ? trained->value->view.count * 4 : 0;
            checksums[array] = rig_read_checksum(device, trained->state[array], size_bytes);
        }
    }
    (void)rig_synchronize(device);
}

outcome train_resident(recipe chosen, size_t steps, size_t *peak_bytes) {
    rig *device = rig_start((rig_options){.standin = {.schedule = STANDIN_LAZY}});
    training run;
    chosen.offloads = false;
    training_start(&run, device, chosen);
    while (run.step < steps) {
        training_step(&run);
    }
    assert_int_equal(counts_now().to_host_bytes + counts_now().to_device_bytes, 0);
    training_finish(&run);
    *peak_bytes = device->peak_bytes;
    rig_finish(device);
    return run.outcome;
}

bool is_same_outcome(const outcome *a, const outcome *b) {
    bool same = memcmp(a->losses, b->losses, sizeof a->losses) == 0 &&
                memcmp(a->checksums, b->checksums, sizeof a->checksums) == 0;
    /* Poison is NaN, which equals nothing. */
    for (size_t step = 0; step < MOST_STEPS; step++) {
        same &= a->norms[step] == b->norms[step];
    }
    return same;
}
