/* Where pieces go. A copy takes space in its tier from its write until the piece changes or dies,
 * and serves every gap in between. */
#include <string.h>

#include "base/error.h"
#include "plan/draft.h"

/* Added to the tier of a copy's gaps, so that the others do not place it again. */
enum {
    PLACED = 2 * EBB_MAX_TIERS
};

typedef struct copy {
    uint32_t stay; /* the one whose gap it is written for */
    int32_t from;
    int32_t length;
} copy;

/* The copy that serves the gap after stay `index`, which leaves. */
static copy find_copy(const ebb_draft *draft, uint32_t index) {
    const ebb_stay *stays = draft->timeline->stays;
    const ebb_move *moves = draft->moves;
    int32_t points = draft->timeline->point_count;
    uint32_t written = index;
    while (!ebb_move_writes(&moves[written])) {
        written = stays[written].previous;
        if (written == index) {
            return (copy){index, 0, points};
        }
    }
    copy found = {written, stays[written].end + moves[written].write_after,
                  ebb_gap_length(&stays[written]) - moves[written].write_after};
    for (uint32_t i = draft->next_stays[written]; !stays[i].dirties; i = draft->next_stays[i]) {
        found.length += stays[i].until - stays[i].first;
    }
    return found;
}

static void set_tier(const ebb_draft *draft, const copy *placed, uint8_t tier) {
    uint32_t i = placed->stay;
    do {
        draft->moves[i].tier = tier;
        i = draft->next_stays[i];
    } while (i != placed->stay && !draft->timeline->stays[i].dirties);
}

/* Gives `tier` the copies that fit it, the costliest to move first. Says whether all did. */
static bool fill_tier(ebb_draft *draft, uint8_t tier) {
    int32_t points = draft->timeline->point_count;
    for (int32_t point = 0; point < points; point++) {
        draft->scratch_bytes[point] = ebb_tier_bytes(&draft->options->tiers[tier]);
    }
    ebb_room_fill(&draft->room, draft->scratch_bytes);
    bool all_fit = true;
    for (uint32_t rank = 0; rank < draft->ranked_count; rank++) {
        uint32_t index = draft->ranking[rank];
        if (draft->moves[index].leaves && draft->moves[index].tier == tier) {
            copy wanted = find_copy(draft, index);
            int64_t size_bytes = draft->timeline->stays[index].size_bytes;
            bool fits = ebb_room_least(&draft->room, wanted.from, wanted.length) >= size_bytes;
            if (fits) {
                ebb_room_take(&draft->room, wanted.from, wanted.length, size_bytes);
            }
            set_tier(draft, &wanted, fits ? tier + PLACED : tier + 1);
            all_fit &= fits;
        }
    }
    return all_fit;
}

static ebb_status report_shortage(const ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    memset(draft->scratch_bytes, 0, ((size_t)points + 1) * sizeof(int64_t));
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        if (draft->moves[i].leaves && draft->moves[i].tier != 0) {
            copy wanted = find_copy(draft, i);
            ebb_mark_span(draft->scratch_bytes, points, wanted.from, wanted.length,
                          timeline->stays[i].size_bytes);
            set_tier(draft, &wanted, 0);
        }
    }
    ebb_integrate(draft->scratch_bytes, points);
    int64_t peak_bytes = 0;
    for (int32_t point = 0; point < points; point++) {
        peak_bytes = ebb_greater(peak_bytes, draft->scratch_bytes[point]);
    }
    return ebb_fail(EBB_DISK_FULL,
                    "too little space for what must leave memory: it takes %.0f MiB (%lld bytes)",
                    (double)peak_bytes / 0x1p20, (long long)peak_bytes);
}

ebb_status ebb_assign_tiers(ebb_draft *draft) {
    const ebb_timeline *timeline = draft->timeline;
    int64_t leaving_bytes = 0;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        draft->moves[i].tier = 1;
        leaving_bytes += draft->moves[i].leaves ? timeline->stays[i].size_bytes : 0;
    }
    if (draft->options->tier_count > 1 &&
        leaving_bytes <= ebb_tier_bytes(&draft->options->tiers[1])) {
        return EBB_OK;
    }
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        draft->next_stays[timeline->stays[i].previous] = i;
    }
    for (uint8_t tier = 1; tier < (uint8_t)draft->options->tier_count; tier++) {
        if (fill_tier(draft, tier)) {
            for (uint32_t i = 0; i < timeline->stay_count; i++) {
                draft->moves[i].tier %= PLACED;
            }
            return EBB_OK;
        }
    }
    return report_shortage(draft);
}
