/* A trace that tests and benchmarks build up by hand. Running out of memory aborts. */
#ifndef EBB_TESTS_SKETCH_H
#define EBB_TESTS_SKETCH_H

#include "plan/plan.h"

typedef struct sketch {
    ebb_trace trace; /* valid after each change */
    ebb_point *points;
    ebb_traced_piece *pieces;
    ebb_use *uses;
} sketch;

/* Each returns the index of what it added. */
uint32_t sketch_point(sketch *self, ebb_phase phase, uint64_t compute_ns, uint64_t unmovable_bytes);
uint32_t sketch_piece(sketch *self, ebb_role role, uint64_t size_bytes);

/* Adds a use of one point, after those that start no later. The result lasts until the next. */
ebb_use *sketch_use(sketch *self, uint32_t piece, uint32_t point, ebb_access access);

void sketch_free(sketch *self);

/* Memory, and a disk without end. */
ebb_plan_options memory_and_disk(uint64_t memory_bytes, double disk_bytes_per_s);

#endif
