/* Makes the plan from the last step, and follows it. Points and blocks are matched by name, so a
 * step that differs loses only the part that differs; making room on demand covers that. */
#include "sched/internal.h"

/* The first step of a new shape still carries the costs of changing over, so plan twice. */
enum {
    SETTLED_REPEATS = 2
};

ebb_piece *ebb_sched_planned_piece(const ebb_sched *sched, size_t index) {
    ebb_piece_name name = ((const ebb_piece_name *)sched->previous.piece_names.items)[index];
    const ebb_block *block = (ebb_block *)ebb_map_get(&sched->block_by_name, name.block);
    return block ? ebb_piece_at(block, name.index, block->piece_count) : NULL;
}

static void fetch(ebb_sched *sched, ebb_piece *piece) {
    if (ebb_is_live(piece->block) || sched->policy.prefetch_layers == EBB_PLANNED) {
        ebb_call_back(sched, piece);
    }
}

static void aim(ebb_sched *sched, ebb_piece *piece, unsigned tier) {
    if (!piece->stays_below && tier != EBB_NOWHERE) {
        EBB_TELL_MEMORY(aim, sched, piece, (ebb_level)(sched->memory->level + tier));
    }
}

/* Waiting is left until it cannot be put off: for a copy until its room is wanted, and for a fetch
 * until its use. */
static void perform(ebb_sched *sched, const ebb_action *action) {
    ebb_piece *piece = ebb_sched_planned_piece(sched, action->piece);
    if (piece && action->kind == EBB_START_EVICTION) {
        aim(sched, piece, action->tier);
        ebb_copy_out(sched, piece);
    } else if (piece && action->kind == EBB_RELEASE) {
        aim(sched, piece, action->tier);
        ebb_sched_send_away(sched, piece);
    } else if (piece && action->kind == EBB_START_FETCH) {
        fetch(sched, piece);
    }
}

static bool is_away_for_room(const ebb_sched *sched, const ebb_piece *piece) {
    bool is_leaving = piece->queue == EBB_QUEUE_LEAVING || piece->queue == EBB_QUEUE_SPARE;
    return is_leaving ? piece->placement != EBB_PLACE_OFFLOAD
                      : !piece->stays_below && sched->memory->state(piece) == EBB_PIECE_ABSENT;
}

/* A new plan, or an evaluation, leaves pieces elsewhere than the plan starts with. */
static void head_for_start(ebb_sched *sched) {
    for (size_t index = 0; index < sched->previous.pieces.count; index++) {
        ebb_piece *piece = ebb_sched_planned_piece(sched, index);
        unsigned tier = sched->progress.plan.start_tiers[index];
        if (!piece || (tier == EBB_NOWHERE && !ebb_sched_is_pressed(sched))) {
            continue; /* the plan did not expect it, but there is room */
        }
        if (tier != 0) {
            aim(sched, piece, tier);
            ebb_sched_send_away(sched, piece);
        } else if (is_away_for_room(sched, piece)) {
            fetch(sched, piece);
        }
    }
}

void ebb_follow_plan(ebb_sched *sched, uint64_t point_name) {
    ebb_progress *progress = &sched->progress;
    const ebb_plan *plan = &progress->plan;
    if (!point_name) {
        return;
    }
    size_t end = progress->exists ? ebb_map_get(&sched->previous.point_by_name, point_name) : 0;
    progress->on_plan = end > progress->next_point;
    if (progress->on_plan && progress->next_point == 0) {
        head_for_start(sched);
    }
    progress->next_point = ebb_max(progress->next_point, end);
    while (progress->next_action < plan->action_count &&
           plan->actions[progress->next_action].point < progress->next_point) {
        perform(sched, &plan->actions[progress->next_action++]);
    }
    EBB_TELL_MEMORY(foresee, sched);
}

static size_t kept_free_bytes(const ebb_sched *sched) {
    const ebb_point *points = sched->previous.points.items;
    size_t peak_bytes = 0;
    for (size_t i = 0; i < sched->previous.points.count; i++) {
        peak_bytes = ebb_max(peak_bytes, points[i].unmovable_bytes);
    }
    return peak_bytes + sched->options.margin_bytes;
}

static bool is_like_the_planned_step(const ebb_sched *sched) {
    const ebb_progress *progress = &sched->progress;
    size_t now_bytes = kept_free_bytes(sched);
    size_t drift_bytes = ebb_excess(now_bytes, progress->kept_free_bytes) +
                         ebb_excess(progress->kept_free_bytes, now_bytes);
    return progress->exists && progress->shape == sched->previous.shape &&
           drift_bytes <= sched->memory->occupancy(sched).limit_bytes / 64;
}

void ebb_describe_tiers(ebb_sched *sched) {
    sched->options = sched->memory->describe(sched);
    ebb_tier *below = &sched->options.tiers[1];
    below->capacity_bytes = ebb_excess(below->capacity_bytes, sched->below_bytes);
}

/* With no plan the step runs on demand. An impossible budget is for the memory to report. */
static void make_plan(ebb_sched *sched, ebb_strategy strategy) {
    ebb_progress *progress = &sched->progress;
    ebb_trace trace = ebb_tracer_trace(&sched->previous);
    ebb_plan_options options = sched->options;
    options.strategy = strategy;
    ebb_plan_free(&progress->plan);
    ebb_status status = ebb_plan_make(&trace, &options, &progress->plan);
    progress->exists = status == EBB_OK;
    progress->shape = sched->previous.shape;
    progress->kept_free_bytes = kept_free_bytes(sched);
    if (status == EBB_DISK_FULL) {
        (void)ebb_sched_ok(sched, ebb_fail(status, "the swap folders have too little free space"));
    }
}

void ebb_renew_plan(ebb_sched *sched) {
    ebb_progress *progress = &sched->progress;
    ebb_describe_tiers(sched);
    progress->repeats = is_like_the_planned_step(sched) ? progress->repeats + 1 : 0;
    progress->next_point = progress->next_action = progress->lent_bytes = 0;
    if (progress->repeats >= SETTLED_REPEATS) {
        return;
    }
    sched->state_placed &= sched->policy.state_mode == EBB_STATE_PLANNED;
    ebb_sched_place_state(sched);
    /* Times matter only to a plan that moves something. A quick draft tells whether to wait. */
    if (sched->memory->catch_up) {
        make_plan(sched, EBB_STRATEGY_BLOCKING);
        if (progress->plan.action_count == 0) {
            return;
        }
        sched->memory->catch_up(sched);
        ebb_describe_tiers(sched);
    }
    make_plan(sched, EBB_STRATEGY_PLANNED);
}
