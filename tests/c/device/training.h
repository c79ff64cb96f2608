/* A workload shaped like training: layers that save tensors, a loss that allocates much at once,
 * backward on a thread of its own, clipping and AdamW. All of it computes on the stand-in. */
#ifndef EBB_TEST_TRAINING_H
#define EBB_TEST_TRAINING_H

#include "rig.h"

enum {
    MOST_LAYERS = 8,
    MOST_STEPS = 8
};

typedef struct recipe {
    size_t layers;
    size_t width;  /* elements in a weight, roughly */
    size_t tokens; /* and in an activation */
    size_t micro_batches;
    bool clips;    /* which makes the host wait for the device once a step */
    bool overlaps; /* updates run during the next forward */
    bool offloads; /* activations leave by policy */
    bool freezes;  /* no weight is trained, only the biases */
    bool threaded;
} recipe;

typedef struct parameter {
    tensor *value;
    tensor *gradient;
    ebb_block *state[EBB_ARRAY_COUNT];
    ebb_job *update;
} parameter;

/* What must be the same bits under every budget. */
typedef struct outcome {
    uint32_t losses[MOST_STEPS];
    double norms[MOST_STEPS];
    uint32_t checksums[2 * MOST_LAYERS][EBB_ARRAY_COUNT];
} outcome;

typedef struct training {
    rig *rig;
    recipe recipe;
    size_t step;
    parameter parameters[2 * MOST_LAYERS]; /* a weight and a bias for each layer */
    struct kept {
        tensor *input;
        tensor *hidden;
        ebb_saved *saved[3]; /* those two, and the weight */
    } kept[MOST_LAYERS];
    tensor *flow; /* what goes from one layer to the next, in either direction */
    outcome outcome;
} training;

void training_start(training *self, rig *device, recipe chosen);
void training_step(training *self);
void training_evaluate(training *self);

/* Runs the updates that are pending, and reads all parameters and state into the outcome. */
void training_finish(training *self);

/* The same steps with everything resident. Gives the device's peak too. */
outcome train_resident(recipe chosen, size_t steps, size_t *peak_bytes);

bool is_same_outcome(const outcome *a, const outcome *b);

#endif
