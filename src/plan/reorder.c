#include "plan/reorder.h"

#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "plan/check.h"

typedef struct point_facts {
    bool writes_parameter;
    bool reads_gradient;
    uint32_t before;  /* if it moves, the point that it comes just before; else 0 */
    uint32_t settled; /* the latest point up to this one that does not move */
    uint32_t index;   /* in the new order */
} point_facts;

/* Each is 1 + a point, or 0 for none. */
typedef struct piece_facts {
    uint32_t first_use; /* these two leave out the updates */
    uint32_t last_use;
    uint32_t last_update; /* for a gradient, in the new order */
} piece_facts;

typedef struct reordering {
    const ebb_trace *trace;
    point_facts *points;
    piece_facts *pieces;
    uint32_t *counts; /* scratch: two for each point, and one more */
} reordering;

#define EBB_EACH_USE(use, trace)               \
    for (const ebb_use *(use) = (trace)->uses; \
         (use) && (use) < (trace)->uses + (trace)->use_count; (use)++)

static ebb_role role_of(const reordering *self, const ebb_use *use) {
    return self->trace->pieces[use->piece].role;
}

static bool is_update(const reordering *self, uint32_t point) {
    const point_facts *facts = &self->points[point];
    return facts->writes_parameter && facts->reads_gradient && point > 0 &&
           point + 1 < self->trace->point_count &&
           self->trace->points[point].phase == EBB_PHASE_UPDATE;
}

/* A creation or a discard is traced at the point after it, and has nothing to do with that. */
static bool is_operand(const reordering *self, const ebb_use *use) {
    return use->access <= EBB_ACCESS_WRITE && is_update(self, use->first_point);
}

static void find_updates(reordering *self) {
    EBB_EACH_USE (use, self->trace) {
        point_facts *point = &self->points[use->first_point];
        ebb_role role = role_of(self, use);
        point->writes_parameter |= role == EBB_ROLE_PARAMETER && use->access == EBB_ACCESS_WRITE;
        point->reads_gradient |= role == EBB_ROLE_GRADIENT && use->access <= EBB_ACCESS_WRITE;
    }
    for (uint32_t i = 1; i < self->trace->point_count; i++) {
        self->points[i].settled = is_update(self, i) ? self->points[i - 1].settled : i;
    }
    EBB_EACH_USE (use, self->trace) {
        piece_facts *piece = &self->pieces[use->piece];
        if (use->access != EBB_ACCESS_DISCARD && !is_operand(self, use)) {
            uint32_t first = self->points[use->first_point].settled + 1;
            piece->first_use = piece->first_use ? piece->first_use : first;
            piece->last_use =
                (uint32_t)ebb_max(piece->last_use, self->points[use->last_point].settled + 1);
        }
    }
}

/* The first point and the last stay the first and the last. */
static void choose_places(reordering *self, ebb_update_place place) {
    EBB_EACH_USE (use, self->trace) {
        const piece_facts *piece = &self->pieces[use->piece];
        uint32_t *before = &self->points[use->first_point].before;
        if (!is_operand(self, use) || !piece->first_use) {
            continue;
        }
        if (place == EBB_BEFORE_FIRST_USE && role_of(self, use) == EBB_ROLE_PARAMETER) {
            uint32_t first = (uint32_t)ebb_max(piece->first_use - 1, 1);
            *before = *before ? (uint32_t)ebb_min(*before, first) : first;
        } else if (place == EBB_AFTER_GRADIENT && role_of(self, use) == EBB_ROLE_GRADIENT) {
            size_t next = ebb_min(piece->last_use, self->trace->point_count - 1);
            *before = (uint32_t)ebb_max(*before, next);
        }
    }
}

static size_t rank_of(const reordering *self, uint32_t point) {
    uint32_t before = self->points[point].before;
    return before ? 2 * (size_t)before : 2 * (size_t)point + 1;
}

/* Turns the count of each key, which stands one place after it, into that key's first index. */
static void accumulate(uint32_t *counts, size_t key_count) {
    for (size_t key = 0; key < key_count; key++) {
        counts[key + 1] += counts[key];
    }
}

static void order_points(reordering *self, ebb_update_place place, ebb_point *ordered) {
    const ebb_point *points = self->trace->points;
    for (uint32_t i = 0; i < self->trace->point_count; i++) {
        self->counts[rank_of(self, i) + 1]++;
    }
    accumulate(self->counts, 2 * self->trace->point_count);
    for (uint32_t i = 0; i < self->trace->point_count; i++) {
        point_facts *facts = &self->points[i];
        facts->index = self->counts[rank_of(self, i)]++;
        ebb_point *point = &ordered[facts->index];
        *point = points[i];
        if (facts->before) { /* between two operators, neither of which is at its peak */
            point->unmovable_bytes = ebb_min(points[facts->before - 1].unmovable_bytes,
                                             points[facts->before].unmovable_bytes);
            point->phase = place == EBB_AFTER_GRADIENT ? EBB_PHASE_BACKWARD : point->phase;
        }
    }
}

static uint32_t settled_index(const reordering *self, uint32_t point) {
    return self->points[self->points[point].settled].index;
}

static ebb_use moved_use(const reordering *self, ebb_use use) {
    if (is_operand(self, &use)) {
        use.first_point = use.last_point = self->points[use.first_point].index;
        use.fetch_point = 0;
    } else {
        use.first_point = settled_index(self, use.first_point);
        use.last_point = settled_index(self, use.last_point);
        use.fetch_point = use.fetch_point ? settled_index(self, use.fetch_point - 1) + 1 : 0;
    }
    return use;
}

/* In no order. Returns their number. */
static size_t move_uses(reordering *self, ebb_use *uses) {
    size_t count = 0;
    EBB_EACH_USE (use, self->trace) {
        if (is_operand(self, use) && role_of(self, use) == EBB_ROLE_GRADIENT) {
            uint32_t *last = &self->pieces[use->piece].last_update;
            *last = (uint32_t)ebb_max(*last, self->points[use->first_point].index + 1);
        }
    }
    EBB_EACH_USE (use, self->trace) {
        if (use->access != EBB_ACCESS_DISCARD || !self->pieces[use->piece].last_update) {
            uses[count++] = moved_use(self, *use);
        }
    }
    for (uint32_t piece = 0; piece < self->trace->piece_count; piece++) {
        uint32_t after = self->pieces[piece].last_update;
        if (after) {
            uses[count++] = (ebb_use){.piece = piece,
                                      .first_point = after,
                                      .last_point = after,
                                      .access = EBB_ACCESS_DISCARD};
        }
    }
    return count;
}

static void sort_uses(reordering *self, const ebb_use *uses, size_t count, ebb_use *sorted) {
    memset(self->counts, 0, (self->trace->point_count + 1) * sizeof *self->counts);
    for (size_t i = 0; i < count; i++) {
        self->counts[uses[i].first_point + 1]++;
    }
    accumulate(self->counts, self->trace->point_count);
    for (size_t i = 0; i < count; i++) {
        sorted[self->counts[uses[i].first_point]++] = uses[i];
    }
}

ebb_status ebb_reorder_updates(const ebb_trace *trace, ebb_update_place place,
                               ebb_reordered *result) {
    *result = (ebb_reordered){0};
    EBB_TRY(ebb_check_trace(trace));
    size_t most_uses = trace->use_count + trace->piece_count + 1;
    ebb_pile pile = {0};
    reordering self = {.trace = trace,
                       .points = EBB_PILE_ZEROS(&pile, trace->point_count, point_facts),
                       .pieces = EBB_PILE_ZEROS(&pile, trace->piece_count + 1, piece_facts),
                       .counts = EBB_PILE_ZEROS(&pile, 2 * trace->point_count + 1, uint32_t)};
    ebb_point *points = EBB_PILE_ZEROS(&pile, trace->point_count, ebb_point);
    ebb_use *unsorted = EBB_PILE_ZEROS(&pile, most_uses, ebb_use);
    ebb_use *uses = EBB_PILE_ZEROS(&pile, most_uses, ebb_use);
    if (pile.lacks_memory) {
        ebb_pile_free(&pile);
        return ebb_out_of_memory("the changed trace");
    }
    find_updates(&self);
    choose_places(&self, place);
    order_points(&self, place, points);
    size_t use_count = move_uses(&self, unsorted);
    sort_uses(&self, unsorted, use_count, uses);
    *result = (ebb_reordered){*trace, pile};
    result->trace.points = points;
    result->trace.uses = uses;
    result->trace.use_count = use_count;
    return EBB_OK;
}
