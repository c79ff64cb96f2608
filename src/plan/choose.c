/* Which pieces leave: gaps are kept in the order of the traffic that they save for the memory and
 * time that they take, for as long as they fit. */
#include <string.h>

#include "base/half.h"
#include "plan/draft.h"

/* A transfer where the link is behind stalls the step; elsewhere it is nearly free. */
#define CONGESTED_PRICE 16.0
/* Writes wear the disk. */
#define WRITE_PRICE 1.25

enum {
    RADIX_BITS = 11,
    RADIX = 1 << RADIX_BITS
};

static int64_t room_for_idle_bytes(const ebb_draft *draft, int32_t point) {
    const ebb_flow *flow = &draft->flows[point];
    return ebb_greater(
        ebb_draft_room_bytes(draft, point) - flow->read_ahead_bytes - flow->write_behind_bytes, 0);
}

/* A clock over two steps that runs only where memory is short, and there by enough to show. */
static void time_scarcity(const ebb_draft *draft, const int64_t *room_bytes, double *scarce_ns) {
    const ebb_timeline *timeline = draft->timeline;
    scarce_ns[0] = 0;
    for (int32_t i = 0; i < 2 * timeline->point_count; i++) {
        int32_t point = ebb_wrap(i, timeline->point_count);
        const ebb_flow *flow = &draft->flows[point];
        double time_ns = 1 + (double)timeline->trace->points[point].compute_ns +
                         (flow->calm_in ? ebb_draft_link_ns(draft, flow) : 0);
        bool is_scarce = timeline->idle_bytes[point] > room_bytes[point];
        scarce_ns[i + 1] = scarce_ns[i] + (is_scarce ? time_ns + scarce_ns[i] * 0x1p-50 : 0);
    }
}

static double price_at(const ebb_draft *draft, int32_t point) {
    return ebb_draft_flow(draft, point)->calm_in ? CONGESTED_PRICE : 1;
}

static double price_of_leaving(const ebb_draft *draft, const ebb_stay *stay, const ebb_move *move) {
    double price = 1e-3;
    if (move->dirty_for != EBB_CLEAN) {
        price += WRITE_PRICE * price_at(draft, stay->end + move->write_after);
    }
    if (!stay->dies && stay->end > stay->first) {
        price += price_at(draft, stay->until);
    }
    return price;
}

/* Positive floats sort as their bits do; the top 22 are precise enough. */
static uint32_t sort_key(double value) {
    return ebb_f32_bits(value < 1e38 ? (float)value : 1e38F) >> (31 - 2 * RADIX_BITS);
}

static void sort_by_digit(const ebb_ranked_gap *from, ebb_ranked_gap *to, uint32_t count,
                          int shift) {
    uint32_t starts[RADIX + 1] = {0};
    for (uint32_t i = 0; i < count; i++) {
        starts[(from[i].key >> shift) % RADIX + 1]++;
    }
    for (int digit = 0; digit < RADIX; digit++) {
        starts[digit + 1] += starts[digit];
    }
    for (uint32_t i = 0; i < count; i++) {
        to[starts[(from[i].key >> shift) % RADIX]++] = from[i];
    }
}

/* Starts with every gap that could leave as leaving. `gaps` holds two entries for each stay. */
static void rank_gaps(ebb_draft *draft, const double *scarce_ns, ebb_ranked_gap *gaps) {
    const ebb_timeline *timeline = draft->timeline;
    uint32_t count = 0;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        ebb_move *move = &draft->moves[i];
        double held_ns = scarce_ns[stay->until] - scarce_ns[stay->end];
        move->leaves = stay->placement == EBB_PLACE_OFFLOAD
                           ? ebb_gap_length(stay) > 0
                           : stay->placement == EBB_PLACE_PLANNED && held_ns > 0;
        if (move->leaves) {
            double price = price_of_leaving(draft, stay, move);
            bool makes_way = draft->tactic.postpones_writes && price < CONGESTED_PRICE &&
                             ebb_draft_flow(draft, stay->end)->calm_in;
            move->may_stay = stay->placement == EBB_PLACE_PLANNED && !makes_way;
            gaps[count++] = (ebb_ranked_gap){sort_key(held_ns / price), i};
        }
    }
    sort_by_digit(gaps, gaps + count, count, 0);
    sort_by_digit(gaps + count, gaps, count, RADIX_BITS);
    for (uint32_t i = 0; i < count; i++) {
        draft->ranking[i] = gaps[i].stay;
    }
    draft->ranked_count = count;
}

/* The chunks of a block rank side by side with the same gap, and share one look at the room. */
static void keep_what_fits(ebb_draft *draft, ebb_room *room) {
    const ebb_stay *stays = draft->timeline->stays;
    for (uint32_t rank = 0; rank < draft->ranked_count;) {
        const ebb_stay *leader = &stays[draft->ranking[rank]];
        int64_t fitting_bytes = ebb_room_least(room, leader->end, ebb_gap_length(leader));
        int64_t kept_bytes = 0;
        for (; rank < draft->ranked_count; rank++) {
            const ebb_stay *stay = &stays[draft->ranking[rank]];
            if (stay->end != leader->end || stay->until != leader->until) {
                break;
            }
            ebb_move *move = &draft->moves[draft->ranking[rank]];
            if (move->may_stay && kept_bytes + stay->size_bytes <= fitting_bytes) {
                move->leaves = false;
                kept_bytes += stay->size_bytes;
            }
        }
        if (kept_bytes > 0) {
            ebb_room_take(room, leader->end, ebb_gap_length(leader), kept_bytes);
        }
    }
}

static void count_free_bytes(ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    memset(draft->free_bytes, 0, ((size_t)points + 1) * sizeof *draft->free_bytes);
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        if (draft->moves[i].leaves) {
            ebb_mark_span(draft->free_bytes, points, stay->end, ebb_gap_length(stay),
                          stay->size_bytes);
        }
    }
    ebb_integrate(draft->free_bytes, points);
    for (int32_t point = 0; point < points; point++) {
        draft->free_bytes[point] +=
            ebb_draft_room_bytes(draft, point) - timeline->idle_bytes[point];
    }
}

void ebb_choose_gaps(ebb_draft *draft) {
    for (int32_t point = 0; point < draft->timeline->point_count; point++) {
        draft->free_bytes[point] = room_for_idle_bytes(draft, point);
    }
    ebb_room_fill(&draft->room, draft->free_bytes);
    time_scarcity(draft, draft->free_bytes, draft->scarce_ns);
    rank_gaps(draft, draft->scarce_ns, draft->gaps);
    keep_what_fits(draft, &draft->room);
    count_free_bytes(draft);
}
