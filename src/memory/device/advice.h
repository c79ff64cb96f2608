/* Which way of keeping optimizer state the measured rates favour. A pure function. */
#ifndef EBB_DEVICE_ADVICE_H
#define EBB_DEVICE_ADVICE_H

#include "sched/report.h"

/* What the updates of one step cover. */
typedef struct ebb_update_load {
    size_t count;
    size_t weight_bytes; /* parameters and gradients */
    size_t moment_bytes;
    size_t master_bytes;
} ebb_update_load;

/* A rate of 0 is unknown. */
typedef struct ebb_update_means {
    size_t device_bytes; /* free for weights and state */
    size_t ram_bytes;
    double link_bytes_per_s; /* the slower direction */
    double disk_bytes_per_s;
    double host_elements_per_s;
} ebb_update_means;

/* `current`, unless another mode is estimated to be clearly faster. */
ebb_state_mode ebb_favoured_mode(ebb_state_mode current, const ebb_update_load *load,
                                 const ebb_update_means *means);

#endif
