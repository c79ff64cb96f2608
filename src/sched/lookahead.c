/* Fetching ahead where no plan says what comes next. */
#include "sched/internal.h"

#define WIDEST_WINDOW_BYTES EBB_GIB

/* Half of what writing behind keeps at hand. With nothing away there is nothing to look for. */
static size_t window_bytes(const ebb_sched *sched) {
    size_t away_bytes = 0;
    for (ebb_level level = sched->memory->level + 1; level < EBB_LEVEL_COUNT; level++) {
        away_bytes += ebb_bytes_in(sched->roles, level);
    }
    size_t limit_bytes = sched->memory->occupancy(sched).limit_bytes;
    return away_bytes > 0 ? ebb_min(limit_bytes / 8, WIDEST_WINDOW_BYTES) : 0;
}

/* Asks for as much of a span as the window holds, and returns what is left of the window. */
static size_t call_span(ebb_sched *sched, ebb_span span, size_t window) {
    EBB_EACH_PIECE (piece, span) {
        if (window > 0 && !piece->stays_below) {
            ebb_call_back(sched, piece);
            window = ebb_excess(window, piece->size_bytes);
        }
    }
    return window;
}

/* Parameters are mostly used in the order in which they were declared. */
void ebb_look_past_parameter(ebb_sched *sched, const ebb_block *block) {
    size_t window = window_bytes(sched);
    ebb_link *link = block->link.next;
    for (int n = 0; link && window > 0 && n < EBB_MOST_BLOCKS_AHEAD; n++, link = link->next) {
        window = call_span(sched, ebb_whole_span(EBB_ITEM(link, ebb_block, link)), window);
    }
}

/* Backward mostly takes saved tensors newest first. */
void ebb_look_past_saved(ebb_sched *sched, const ebb_saved *saved) {
    size_t window = window_bytes(sched);
    bool activations_by_hand = sched->policy.prefetch_layers != EBB_PLANNED;
    ebb_link *link = saved->link.previous;
    for (int n = 0; link && window > 0 && n < EBB_MOST_BLOCKS_AHEAD; n++, link = link->previous) {
        ebb_span span = EBB_ITEM(link, ebb_saved, link)->span;
        if (!activations_by_hand || ebb_is_live(span.block)) {
            window = call_span(sched, span, window);
        }
    }
}

void ebb_look_layers_ahead(ebb_sched *sched, const ebb_saved *saved) {
    size_t distance = sched->policy.prefetch_layers;
    EBB_EACH_PIECE (piece, saved->span) {
        if (!ebb_is_live(piece->block)) {
            ebb_tracer_fix_fetch(&sched->tracer, piece, saved->layer, distance);
        }
    }
    for (ebb_link *link = saved->link.previous; link; link = link->previous) {
        const ebb_saved *earlier = EBB_ITEM(link, ebb_saved, link);
        if (earlier->layer < ebb_excess(saved->layer, distance) || earlier->layer > saved->layer) {
            break;
        }
        if (!ebb_is_live(earlier->span.block)) {
            (void)call_span(sched, earlier->span, SIZE_MAX);
        }
    }
}

/* A piece may serve many slices, so only the slice's part of it counts. */
static size_t call_operand(ebb_sched *sched, ebb_range range, size_t window) {
    bool is_called = call_span(sched, ebb_span_in_block(range), SIZE_MAX) < SIZE_MAX;
    return ebb_excess(window, is_called ? range.size_bytes : 0);
}

void ebb_look_past_job(ebb_sched *sched, const ebb_job *job, const ebb_slice *slice) {
    ebb_sched_look_past_slice(sched, job, slice, call_operand, window_bytes(sched));
}
