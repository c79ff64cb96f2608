/* A workload shaped like training, which drives RAM and its scheduler with no Python.
 *
 * Each function returns its first failure that `tries_again` did not excuse. A test that links this
 * wraps ebb_os_process_usage and ebb_os_process_lag_bytes: the pool then counts as the whole
 * process, so that a sanitizer's own memory does not. */
#ifndef EBB_TEST_JOB_H
#define EBB_TEST_JOB_H

#include "memory/ram/internal.h"
#include "tasks/adamw.h"

enum {
    JOB_MOST_LAYERS = 8,
    JOB_STATE_ARRAYS = 3 /* the weights and their two moments */
};

typedef struct job_layer {
    float *state[JOB_STATE_ARRAYS];
    float *gradient;
    char *activation;
    size_t activation_bytes;
    bool owns_activation;
    ebb_saved *saved;
    ebb_job *update;
} job_layer;

typedef struct job {
    ebb_ram_options options;
    size_t chunk_bytes; /* 0: RAM's own */
    size_t layer_count;
    size_t weight_counts[JOB_MOST_LAYERS];
    size_t activation_bytes;
    uint64_t shape_seed; /* unless 0, each activation has a random size up to the above */
    bool (*tries_again)(ebb_status failure); /* may be NULL */

    ebb_ram *ram;
    job_layer layers[JOB_MOST_LAYERS];
    ebb_hold *holds[2];
    uint64_t steps;
    uint32_t saved_crc32c;
} job;

/* Opens a session, and builds the model in it. One job exists at a time. */
ebb_status job_open(job *self);

/* Gives up the step under way, and puts everything as it was before the first. */
ebb_status job_reset(job *self);

ebb_status job_forward(job *self);
ebb_status job_backward(job *self);

/* Both of those, the norm and the update. */
ebb_status job_step(job *self);

/* To and from a new file. A file that does not match its checksum is EBB_CORRUPT. */
ebb_status job_save(job *self, const char *path);
ebb_status job_load(job *self, const char *path);

/* Of every bit of the state, read as any other code would. */
uint32_t job_digest(const job *self);

bool job_is_damaged(const job *self);

/* Gives everything back to RAM, which must be closed, and destroys that. */
void job_destroy(job *self);

#endif
