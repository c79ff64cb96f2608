#include "plan/timeline.h"

#include "base/error.h"
#include "plan/check.h"

/* What is known of a piece while its uses are read in order. Counts are 1 + the value, 0 if none.
 */
typedef struct piece_history {
    uint32_t first_stay;
    uint32_t last_stay;
    uint32_t opening_discard; /* the first before its first stay */
    uint32_t discard;         /* the first since its last stay */
    bool is_used;
} piece_history;

void ebb_mark_span(int64_t *steps, int32_t point_count, int32_t from, int32_t length,
                   int64_t bytes) {
    int32_t start = ebb_wrap(from, point_count);
    int32_t stop = start + length;
    steps[start] += bytes;
    if (stop > point_count) {
        steps[0] += bytes;
        stop -= point_count;
    }
    steps[stop] -= bytes;
}

void ebb_integrate(int64_t *steps, int32_t point_count) {
    for (int32_t point = 1; point <= point_count; point++) {
        steps[point] += steps[point - 1];
    }
}

static ebb_stay *append_stay(ebb_timeline *timeline, uint32_t piece) {
    const ebb_traced_piece *facts = &timeline->trace->pieces[piece];
    ebb_stay *stay = &timeline->stays[timeline->stay_count];
    *stay = (ebb_stay){.size_bytes = (int64_t)facts->size_bytes,
                       .piece = piece,
                       .previous = timeline->stay_count++,
                       .placement = facts->placement};
    return stay;
}

/* Ends the gap after `stay`, given the next stay and the discard between the two, if any. */
static void close_gap(ebb_stay *stay, int32_t next_first, bool next_creates, uint32_t discard) {
    stay->dies = next_creates;
    if (!next_creates) {
        stay->until = next_first;
    } else {
        stay->until = (int32_t)discard > stay->end ? (int32_t)discard - 1 : stay->end;
    }
}

static void add_use(ebb_timeline *timeline, const ebb_use *use, piece_history *history) {
    int32_t first = (int32_t)use->first_point;
    bool creates = use->access == EBB_ACCESS_CREATE || history->discard;
    ebb_stay *stay = history->last_stay ? &timeline->stays[history->last_stay - 1] : NULL;
    if (!history->last_stay || first >= stay->end) {
        ebb_stay *next = append_stay(timeline, use->piece);
        next->first = first;
        next->creates = creates;
        next->fetch_point = use->fetch_point;
        if (stay) {
            close_gap(stay, first, creates, history->discard);
            next->previous = history->last_stay - 1;
        } else {
            history->first_stay = timeline->stay_count;
            history->opening_discard = history->discard;
        }
        history->last_stay = timeline->stay_count;
        stay = next;
    }
    if ((int32_t)use->last_point >= stay->end) {
        stay->end = (int32_t)use->last_point + 1;
    }
    stay->dirties |= creates || use->access == EBB_ACCESS_WRITE;
    history->discard = 0;
}

static void close_cycle(ebb_timeline *timeline, const piece_history *history) {
    ebb_stay *opening = &timeline->stays[history->first_stay - 1];
    uint32_t discard = history->discard;
    opening->creates |= discard != 0;
    opening->dirties |= discard != 0;
    if (!discard && history->opening_discard) {
        discard = history->opening_discard + (uint32_t)timeline->point_count;
    }
    opening->previous = history->last_stay - 1;
    close_gap(&timeline->stays[opening->previous], opening->first + timeline->point_count,
              opening->creates, discard);
}

static void add_unused_pieces(ebb_timeline *timeline, piece_history *histories) {
    const ebb_trace *trace = timeline->trace;
    for (size_t i = 0; i < trace->use_count; i++) {
        histories[trace->uses[i].piece].is_used = true;
    }
    for (uint32_t piece = 0; piece < trace->piece_count; piece++) {
        if (!histories[piece].is_used) {
            append_stay(timeline, piece)->until = timeline->point_count;
        }
    }
}

static void add_stays(ebb_timeline *timeline, piece_history *histories) {
    const ebb_trace *trace = timeline->trace;
    for (size_t i = 0; i < trace->use_count; i++) {
        const ebb_use *use = &trace->uses[i];
        piece_history *history = &histories[use->piece];
        if (use->access != EBB_ACCESS_DISCARD) {
            add_use(timeline, use, history);
        } else if (!history->discard) {
            history->discard = use->first_point + 1;
        }
    }
    for (size_t piece = 0; piece < trace->piece_count; piece++) {
        if (histories[piece].first_stay) {
            close_cycle(timeline, &histories[piece]);
        }
    }
}

/* Two counting sorts. `ends` and `deaths` each have point_count + 2 zeros. */
static void sort_stays(ebb_timeline *timeline, uint32_t *ends, uint32_t *deaths) {
    int32_t points = timeline->point_count;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        ends[stay->end + 1]++;
        deaths[ebb_wrap(stay->until, points) + 1] += stay->dies;
    }
    for (int32_t point = 0; point <= points; point++) {
        ends[point + 1] += ends[point];
        deaths[point + 1] += deaths[point];
    }
    timeline->death_count = deaths[points];
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        timeline->by_end[ends[stay->end]++] = i;
        if (stay->dies) {
            timeline->deaths[deaths[ebb_wrap(stay->until, points)]++] = i;
        }
    }
}

static void sum_bytes(ebb_timeline *timeline) {
    int32_t points = timeline->point_count;
    int64_t *pinned = timeline->pinned_bytes;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        ebb_mark_span(pinned, points, stay->first, stay->end - stay->first, stay->size_bytes);
        ebb_mark_span(stay->placement == EBB_PLACE_KEEP ? pinned : timeline->idle_bytes, points,
                      stay->end, ebb_gap_length(stay), stay->size_bytes);
    }
    ebb_integrate(pinned, points);
    ebb_integrate(timeline->idle_bytes, points);
    for (int32_t point = 0; point < points; point++) {
        pinned[point] += (int64_t)timeline->trace->points[point].unmovable_bytes;
    }
}

ebb_status ebb_timeline_build(const ebb_trace *trace, ebb_timeline *timeline) {
    *timeline = (ebb_timeline){0};
    EBB_TRY(ebb_check_trace(trace));
    size_t most_stays = trace->use_count + trace->piece_count + 1;
    size_t slots = trace->point_count + 2;
    ebb_pile pile = {0};
    *timeline = (ebb_timeline){.trace = trace,
                               .point_count = (int32_t)trace->point_count,
                               .stays = EBB_PILE_ZEROS(&pile, most_stays, ebb_stay),
                               .by_end = EBB_PILE_ZEROS(&pile, most_stays, uint32_t),
                               .deaths = EBB_PILE_ZEROS(&pile, most_stays, uint32_t),
                               .pinned_bytes = EBB_PILE_ZEROS(&pile, slots, int64_t),
                               .idle_bytes = EBB_PILE_ZEROS(&pile, slots, int64_t)};
    piece_history *histories = EBB_PILE_ZEROS(&pile, trace->piece_count + 1, piece_history);
    uint32_t *counts = EBB_PILE_ZEROS(&pile, 2 * slots, uint32_t);
    if (pile.lacks_memory) {
        ebb_pile_free(&pile);
        return ebb_out_of_memory("the trace");
    }
    timeline->pile = pile;
    add_unused_pieces(timeline, histories);
    add_stays(timeline, histories);
    sort_stays(timeline, counts, counts + slots);
    sum_bytes(timeline);
    return EBB_OK;
}
