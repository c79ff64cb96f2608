#include "sketch.h"

#include <stdlib.h>

/* Doubles the array whenever `count` reaches a power of two. */
static void *with_room_for_one_more(void *array, size_t count, size_t item_bytes) {
    if (count & (count - 1)) {
        return array;
    }
    void *grown = realloc(array, (count ? 2 * count : 1) * item_bytes);
    if (!grown) {
        abort();
    }
    return grown;
}

uint32_t sketch_point(sketch *self, ebb_phase phase, uint64_t compute_ns,
                      uint64_t unmovable_bytes) {
    ebb_trace *trace = &self->trace;
    trace->points = self->points =
        with_room_for_one_more(self->points, trace->point_count, sizeof(ebb_point));
    self->points[trace->point_count] = (ebb_point){compute_ns, unmovable_bytes, phase};
    return (uint32_t)trace->point_count++;
}

uint32_t sketch_piece(sketch *self, ebb_role role, uint64_t size_bytes) {
    ebb_trace *trace = &self->trace;
    trace->pieces = self->pieces =
        with_room_for_one_more(self->pieces, trace->piece_count, sizeof(ebb_traced_piece));
    self->pieces[trace->piece_count] = (ebb_traced_piece){size_bytes, role, EBB_PLACE_PLANNED};
    return (uint32_t)trace->piece_count++;
}

ebb_use *sketch_use(sketch *self, uint32_t piece, uint32_t point, ebb_access access) {
    ebb_trace *trace = &self->trace;
    trace->uses = self->uses =
        with_room_for_one_more(self->uses, trace->use_count, sizeof(ebb_use));
    size_t slot = trace->use_count++;
    for (; slot > 0 && self->uses[slot - 1].first_point > point; slot--) {
        self->uses[slot] = self->uses[slot - 1];
    }
    self->uses[slot] = (ebb_use){piece, point, point, access, 0};
    return &self->uses[slot];
}

void sketch_free(sketch *self) {
    free(self->points);
    free(self->pieces);
    free(self->uses);
    *self = (sketch){0};
}

ebb_plan_options memory_and_disk(uint64_t memory_bytes, double disk_bytes_per_s) {
    return (ebb_plan_options){.tiers = {{.capacity_bytes = memory_bytes},
                                        {UINT64_MAX, disk_bytes_per_s, disk_bytes_per_s, 0}},
                              .tier_count = 2};
}
