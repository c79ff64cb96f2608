#include "plan/rewrite.h"

#include <string.h>

#include "base/error.h"
#include "base/numbers.h"

/* The pieces that were first saved at the points from `from` to `to`, and are still kept. */
#define EACH_SAVED(piece, self, from, to)                                            \
    for (uint32_t point = (from); point <= (to); point++)                            \
        for (uint32_t piece = (self)->first_saved[point] - 1; (piece) != UINT32_MAX; \
             (piece) = (self)->next_saved[piece] - 1)                                \
            if (!(self)->is_dropped[piece] && (self)->reads[piece].last > 0)

static void widen(ebb_reads *reads, ebb_reads other) {
    bool is_first = reads->last == 0 || other.first < reads->first;
    reads->first = is_first ? other.first : reads->first;
    reads->last = (uint32_t)ebb_max(reads->last, other.last);
}

static void start_afresh(ebb_rewriter *self) {
    const ebb_trace *trace = self->trace;
    memcpy(self->points, trace->points, trace->point_count * sizeof(ebb_point));
    memset(self->reads, 0, trace->piece_count * sizeof *self->reads);
    memset(self->is_dropped, 0, trace->piece_count * sizeof *self->is_dropped);
    self->added_count = 0;
    for (const ebb_use *use = trace->uses; use < trace->uses + trace->use_count; use++) {
        if (use->access == EBB_ACCESS_READ &&
            trace->points[use->first_point].phase == EBB_PHASE_BACKWARD) {
            widen(&self->reads[use->piece], (ebb_reads){use->first_point, use->last_point});
        }
    }
}

/* Each piece is dropped once, and each use of a weight repeated once: reruns do not overlap. */
static size_t most_added(const ebb_rewriter *self) {
    size_t count = 2 * self->trace->piece_count + self->trace->use_count + 1;
    for (size_t i = 0; i < self->regions->count; i++) {
        const uint32_t *sources = self->regions->items[i].sources;
        for (size_t k = 0; k < EBB_MOST_SOURCES && sources[k]; k++) {
            EACH_SAVED (piece, self, sources[k] - 1, sources[k] - 1) {
                count++;
            }
        }
        count += 3;
    }
    return count;
}

ebb_status ebb_rewriter_open(ebb_rewriter *self, const ebb_trace *trace,
                             const ebb_regions *regions) {
    size_t pieces = trace->piece_count + regions->count + 1;
    ebb_pile *pile = &self->pile;
    *self = (ebb_rewriter){.trace = trace, .regions = regions};
    self->first_saved = EBB_PILE_ZEROS(pile, trace->point_count, uint32_t);
    self->next_saved = EBB_PILE_ZEROS(pile, pieces, uint32_t);
    self->reads = EBB_PILE_ZEROS(pile, pieces, ebb_reads);
    self->is_dropped = EBB_PILE_ZEROS(pile, pieces, bool);
    self->points = EBB_PILE_ZEROS(pile, trace->point_count, ebb_point);
    self->pieces = EBB_PILE_ZEROS(pile, pieces, ebb_traced_piece);
    if (pile->lacks_memory) {
        return ebb_out_of_memory("the plan");
    }
    for (uint32_t piece = 0; piece < trace->piece_count; piece++) {
        uint32_t saved_at = regions->saved_at[piece];
        self->pieces[piece] = trace->pieces[piece];
        if (saved_at) {
            self->next_saved[piece] = self->first_saved[saved_at - 1];
            self->first_saved[saved_at - 1] = piece + 1;
        }
    }
    start_afresh(self);
    size_t added = most_added(self);
    self->added = EBB_PILE_ZEROS(pile, added, ebb_use);
    self->uses = EBB_PILE_ZEROS(pile, added + trace->use_count, ebb_use);
    return pile->lacks_memory ? ebb_out_of_memory("the plan") : EBB_OK;
}

ebb_region_facts ebb_facts_of_region(const ebb_rewriter *self, const ebb_region *region) {
    ebb_region_facts facts = {.cost_ns = region->cost_ns};
    EACH_SAVED (piece, self, region->first_point, region->last_point) {
        facts.dropped_bytes += self->pieces[piece].size_bytes;
        widen(&facts.reads, self->reads[piece]);
    }
    for (uint32_t i = region->first_point; region->is_rerun && i <= region->last_point; i++) {
        const ebb_point *point = &self->trace->points[i];
        facts.cost_ns += point->phase == EBB_PHASE_FORWARD
                             ? ebb_excess(point->compute_ns, self->regions->hook_ns)
                             : 0;
    }
    return facts;
}

static void add_use(ebb_rewriter *self, uint32_t piece, ebb_access access, uint32_t first,
                    uint32_t last) {
    uint32_t end = (uint32_t)self->trace->point_count - 1;
    self->added[self->added_count++] =
        (ebb_use){piece, (uint32_t)ebb_min(first, end), (uint32_t)ebb_min(last, end), access, 0};
}

static void add_inputs(ebb_rewriter *self, size_t index, ebb_reads reads) {
    const ebb_region *region = &self->regions->items[index];
    uint32_t inputs = (uint32_t)(self->trace->piece_count + index);
    self->pieces[inputs].size_bytes = region->kept_bytes;
    add_use(self, inputs, EBB_ACCESS_CREATE, region->last_point, region->last_point);
    add_use(self, inputs, EBB_ACCESS_READ, reads.first, reads.last);
    add_use(self, inputs, EBB_ACCESS_DISCARD, reads.last + 1, reads.last + 1);
}

static void add_weights(ebb_rewriter *self, const ebb_region *region, uint32_t when) {
    const ebb_trace *trace = self->trace;
    for (const ebb_use *use = trace->uses;
         use < trace->uses + trace->use_count && use->first_point <= region->last_point; use++) {
        if (use->first_point >= region->first_point &&
            trace->pieces[use->piece].role == EBB_ROLE_PARAMETER &&
            trace->points[use->first_point].phase == EBB_PHASE_FORWARD &&
            use->access <= EBB_ACCESS_WRITE) {
            add_use(self, use->piece, EBB_ACCESS_READ, when, when);
        }
    }
}

static void unhook(ebb_rewriter *self, uint32_t point) {
    uint64_t least_ns = ebb_excess(self->trace->points[point].compute_ns, self->regions->hook_ns);
    uint64_t *compute_ns = &self->points[point].compute_ns;
    *compute_ns = ebb_max(ebb_excess(*compute_ns, self->regions->hook_ns), least_ns);
}

/* What is made again stays in place until its last read. */
static void recompute(ebb_rewriter *self, size_t index) {
    const ebb_region *region = &self->regions->items[index];
    ebb_region_facts facts = ebb_facts_of_region(self, region);
    uint32_t when = facts.reads.first;
    if (facts.dropped_bytes == 0) {
        return;
    }
    self->points[when].compute_ns += facts.cost_ns;
    self->points[when].unmovable_bytes += region->scratch_bytes;
    EACH_SAVED (piece, self, region->first_point, region->last_point) {
        uint32_t last = self->reads[piece].last;
        add_use(self, piece, EBB_ACCESS_CREATE, when, last);
        add_use(self, piece, EBB_ACCESS_DISCARD, last + 1, last + 1);
        self->is_dropped[piece] = true;
        if (region->is_rerun) {
            unhook(self, point);
            unhook(self, last);
        }
    }
    for (size_t k = 0; k < EBB_MOST_SOURCES && region->sources[k]; k++) {
        EACH_SAVED (piece, self, region->sources[k] - 1, region->sources[k] - 1) {
            add_use(self, piece, EBB_ACCESS_READ, when, when);
            widen(&self->reads[piece], (ebb_reads){when, when});
        }
    }
    if (region->kept_bytes > 0) {
        add_inputs(self, index, facts.reads);
    }
    if (region->is_rerun) {
        add_weights(self, region, when);
    }
}

static int earlier_first(const void *left, const void *right) {
    uint32_t a = ((const ebb_use *)left)->first_point;
    uint32_t b = ((const ebb_use *)right)->first_point;
    return (a > b) - (a < b);
}

static size_t merge_uses(ebb_rewriter *self) {
    const ebb_use *old = self->trace->uses;
    const ebb_use *old_end = old + self->trace->use_count;
    const ebb_use *added = self->added;
    const ebb_use *added_end = added + self->added_count;
    size_t count = 0;
    qsort(self->added, self->added_count, sizeof *self->added, earlier_first);
    while (old < old_end || added < added_end) {
        if (old == old_end || (added < added_end && added->first_point < old->first_point)) {
            self->uses[count++] = *added++;
        } else if (!self->is_dropped[(old++)->piece]) {
            self->uses[count++] = old[-1];
        }
    }
    return count;
}

/* Reruns come first, since they leave nothing to the operators inside them. Those go from last to
 * first: making one tensor may call for another sooner than its own use does. */
ebb_trace ebb_rewrite(ebb_rewriter *self, const bool *chosen) {
    const ebb_regions *regions = self->regions;
    size_t piece_count = self->trace->piece_count;
    start_afresh(self);
    memset(self->pieces + piece_count, 0, regions->count * sizeof *self->pieces);
    for (int reruns = 1; reruns >= 0; reruns--) {
        for (size_t i = regions->count; i-- > 0;) {
            if (chosen[i] && regions->items[i].is_rerun == reruns) {
                recompute(self, i);
            }
        }
    }
    return (ebb_trace){self->points,
                       self->pieces,
                       self->uses,
                       self->trace->point_count,
                       piece_count + regions->count,
                       merge_uses(self)};
}
