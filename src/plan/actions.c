/* Turns a finished draft into a list of actions. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "plan/draft.h"

/* The order within a point. It keeps writes in the order in which their memory is wanted, and
 * fetches in the order of need. */
typedef enum turn {
    WRITE,
    UNHURRIED_WRITE,
    RELEASE,
    FETCH,
    FETCH_FOR_NEXT_STEP,
    TURN_COUNT
} turn;

static const ebb_action_kind KINDS[TURN_COUNT] = {
    [WRITE] = EBB_START_EVICTION, [UNHURRIED_WRITE] = EBB_START_EVICTION,  [RELEASE] = EBB_RELEASE,
    [FETCH] = EBB_START_FETCH,    [FETCH_FOR_NEXT_STEP] = EBB_START_FETCH,
};

/* A counting sort: the first pass, without `actions`, counts each turn of each point. */
typedef struct sorter {
    const ebb_draft *draft;
    uint32_t *slots;
    ebb_action *actions;
} sorter;

static void add(const sorter *self, uint32_t stay, int32_t when, turn place) {
    const ebb_timeline *timeline = self->draft->timeline;
    uint32_t point = (uint32_t)ebb_wrap(when, timeline->point_count);
    uint32_t slot = self->slots[(size_t)point * TURN_COUNT + place]++;
    if (self->actions) {
        self->actions[slot] = (ebb_action){point, timeline->stays[stay].piece, KINDS[place],
                                           self->draft->moves[stay].tier};
    }
}

static void add_departure(const sorter *self, uint32_t index) {
    const ebb_move *move = &self->draft->moves[index];
    int32_t end = self->draft->timeline->stays[index].end;
    if (ebb_move_writes(move)) {
        add(self, index, end + move->write_after, move->write_after ? UNHURRIED_WRITE : WRITE);
    }
    add(self, index, end + ebb_release_after(move), RELEASE);
}

static void add_all(const sorter *self) {
    const ebb_draft *draft = self->draft;
    const ebb_timeline *timeline = draft->timeline;
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        if (draft->moves[i].leaves && stay->end > stay->first) {
            add_departure(self, i);
        }
        if (ebb_draft_fetches(draft, stay)) {
            int32_t start = stay->first - draft->moves[stay->previous].fetch_ahead;
            add(self, stay->previous, start, start < 0 ? FETCH_FOR_NEXT_STEP : FETCH);
        }
    }
}

static uint32_t counts_to_starts(uint32_t *slots, size_t slot_count) {
    uint32_t total = 0;
    for (size_t i = 0; i < slot_count; i++) {
        uint32_t count = slots[i];
        slots[i] = total;
        total += count;
    }
    return total;
}

/* Where each piece is as the step ends, after the discards that open the next. */
static void find_start_tiers(const ebb_draft *draft, uint8_t *start_tiers) {
    const ebb_timeline *timeline = draft->timeline;
    int32_t points = timeline->point_count;
    memset(start_tiers, EBB_NOWHERE, timeline->trace->piece_count);
    for (uint32_t i = 0; i < timeline->stay_count; i++) {
        const ebb_stay *stay = &timeline->stays[i];
        const ebb_move *move = &draft->moves[i];
        if (stay->until >= points + stay->dies) {
            bool is_away = move->leaves && stay->end + ebb_release_after(move) < points &&
                           stay->until - move->fetch_ahead >= points;
            start_tiers[stay->piece] = is_away ? move->tier : 0;
        }
    }
}

ebb_status ebb_write_actions(const ebb_draft *draft, ebb_plan *plan) {
    size_t slot_count = (size_t)draft->timeline->point_count * TURN_COUNT;
    sorter self = {draft, calloc(slot_count, sizeof(uint32_t)), NULL};
    *plan = (ebb_plan){.start_tiers = malloc(draft->timeline->trace->piece_count + 1)};
    if (self.slots && plan->start_tiers) {
        add_all(&self);
        plan->action_count = counts_to_starts(self.slots, slot_count);
        self.actions = malloc((plan->action_count + 1) * sizeof *self.actions);
    }
    plan->actions = self.actions;
    if (self.actions) {
        add_all(&self);
        find_start_tiers(draft, plan->start_tiers);
    } else {
        ebb_plan_free(plan);
    }
    free(self.slots);
    return plan->actions ? EBB_OK : ebb_out_of_memory("the plan");
}

void ebb_plan_free(ebb_plan *plan) {
    free(plan->actions);
    free(plan->start_tiers);
    *plan = (ebb_plan){0};
}
