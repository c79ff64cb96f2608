/* What a memory has done with its budget since it opened. */
#ifndef EBB_SCHED_REPORT_H
#define EBB_SCHED_REPORT_H

#include <stdbool.h>

#include "sched/blame.h"

/* The tiers. A memory computes in one of the first two, and has those below it as well. */
typedef enum ebb_level {
    EBB_ON_DEVICE,
    EBB_IN_RAM,
    EBB_ON_DISK,
    EBB_LEVEL_COUNT
} ebb_level;

typedef enum ebb_state_mode {
    EBB_STATE_PLANNED, /* optimizer state moves like any other block */
    EBB_STATE_VIRTUAL, /* a device updates it where it lies, in mapped host memory */
    EBB_STATE_HOST,    /* it stays off the device, and the host updates it */
    EBB_STATE_MODE_COUNT
} ebb_state_mode;

/* For the movable blocks of one role. */
typedef struct ebb_role_counts {
    /* With fetches under way. RAM counts a piece in one tier; a device, in each that has a copy. */
    size_t bytes[EBB_LEVEL_COUNT];
    size_t peak_bytes[EBB_LEVEL_COUNT];
    size_t peak_total_bytes; /* of all tiers together */
    uint64_t total_bytes;    /* all that ever became movable */
    uint64_t to_host_bytes;
    uint64_t to_device_bytes;
    uint64_t mapped_bytes; /* updated in place by the device: they cross the link both ways */
    uint64_t written_bytes;
    uint64_t read_bytes;
} ebb_role_counts;

/* Adds bytes to a tier's count, or takes them out. */
void ebb_count_bytes(ebb_role_counts *counts, ebb_level level, size_t size_bytes, bool add);

/* A reading of the clock and of all that has been written to disk, or the difference of two. */
typedef struct ebb_wear {
    uint64_t time_ns;
    uint64_t written_bytes;
} ebb_wear;

typedef struct ebb_report {
    size_t budget_bytes;
    size_t peak_bytes;
    size_t needed_bytes; /* a budget that works for what has run so far */
    size_t swap_bytes;
    uint64_t steps;
    uint64_t stall_ns;     /* that computing has waited for transfers */
    uint64_t missed_bytes; /* fetched at their use, which nothing had foreseen */
    uint64_t recomputed_bytes;
    uint64_t resting_steps;
    uint64_t overshoots; /* by what the user's code did between two hooks */
    bool planned;        /* the next step has a plan; else it pages on demand */
    bool swap_in_memory;
    ebb_role_counts roles[EBB_ROLE_COUNT];
    ebb_blame blame;

    ebb_wear last_step; /* from the end of the step before */
    uint64_t last_step_stall_ns;
    bool took_the_norm; /* of the gradients, in that step */

    /* Measured; 0 until there is enough to go by. */
    double disk_read_bytes_per_s;
    double disk_write_bytes_per_s;
    double to_host_bytes_per_s;
    double to_device_bytes_per_s;

    /* Only a device has these. */
    size_t peak_reserved_bytes;
    size_t margin_bytes; /* with the part of the allocator's pages that was found unusable */
    size_t pinned_bytes; /* the whole pool, with any pageable part */
    size_t pinned_peak_bytes;
    size_t pageable_peak_bytes; /* not 0: pinning was refused, and copies may block the host */
    ebb_state_mode state_mode;
    ebb_state_mode favoured_mode; /* by the measured rates; only ever advice */
} ebb_report;

/* The bytes of all roles in one tier. */
size_t ebb_bytes_in(const ebb_role_counts *roles, ebb_level level);

#endif
