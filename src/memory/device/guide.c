/* Makes the plan over three tiers from the last step, and follows it. */
#include "io/queue_files.h"
#include "memory/device/internal.h"

/* Until they have been measured. */
#define GUESSED_LINK_BYTES_PER_S 12e9
#define GUESSED_DISK_BYTES_PER_S 1e9

/* Bounds the search for what to read from disk next. */
enum {
    MOST_ACTIONS_AHEAD = 512
};

static ebb_tier_piece *piece_at(const ebb_tier_runtime *runtime, size_t index) {
    ebb_piece_name name = ((const ebb_piece_name *)runtime->previous.piece_names.items)[index];
    ebb_tier_block *block = (ebb_tier_block *)ebb_map_get(&runtime->block_by_name, name.block);
    return block && name.chunk < block->piece_count ? &block->pieces[name.chunk] : NULL;
}

static void fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece) {
    if (piece->block->role != EBB_ROLE_ACTIVATION ||
        runtime->policy.prefetch_layers == EBB_PLANNED) {
        ebb_tier_call_back(runtime, piece);
    }
}

static void aim(ebb_tier_runtime *runtime, ebb_tier_piece *piece, unsigned tier) {
    if (!piece->host_side) {
        piece->to_disk = tier == EBB_ON_DISK;
        ebb_tier_rerack_piece(runtime, piece);
    }
}

/* Waiting is left until it cannot be put off: for a copy until its room is wanted, and for a fetch
 * until its use. */
static void perform(ebb_tier_runtime *runtime, const ebb_action *action) {
    ebb_tier_piece *piece = piece_at(runtime, action->piece);
    if (piece && action->kind == EBB_START_EVICTION) {
        aim(runtime, piece, action->tier);
        ebb_tier_write_out(runtime, piece);
    } else if (piece && action->kind == EBB_RELEASE) {
        aim(runtime, piece, action->tier);
        ebb_tier_send_away(runtime, piece);
    } else if (piece && action->kind == EBB_START_FETCH) {
        fetch(runtime, piece);
    }
}

/* A new plan, or an evaluation, leaves pieces elsewhere than the plan starts with. */
static void head_for_start(ebb_tier_runtime *runtime) {
    for (size_t index = 0; index < runtime->previous.pieces.count; index++) {
        ebb_tier_piece *piece = piece_at(runtime, index);
        unsigned tier = runtime->course.plan.start_tiers[index];
        if (!piece || tier == EBB_NOWHERE) {
            continue;
        }
        if (tier != EBB_ON_DEVICE) {
            aim(runtime, piece, tier);
            ebb_tier_send_away(runtime, piece);
        } else if (piece->state == EBB_PIECE_ABSENT && !piece->host_side) {
            fetch(runtime, piece);
        }
    }
}

void ebb_tier_follow(ebb_tier_runtime *runtime, uint64_t point_name) {
    if (!point_name) {
        return;
    }
    if (ebb_course_reach(&runtime->course, &runtime->previous, point_name)) {
        head_for_start(runtime);
    }
    const ebb_action *action = NULL;
    while ((action = ebb_course_take_action(&runtime->course))) {
        perform(runtime, action);
    }
    ebb_tier_set_headroom(runtime);
}

void ebb_tier_stage_plan(ebb_tier_runtime *runtime) {
    const ebb_course *course = &runtime->course;
    size_t end = ebb_min(course->plan.action_count, course->next_action + MOST_ACTIONS_AHEAD);
    for (size_t i = course->next_action; course->on_course && i < end; i++) {
        const ebb_action *action = &course->plan.actions[i];
        ebb_tier_piece *piece =
            action->kind == EBB_START_FETCH ? piece_at(runtime, action->piece) : NULL;
        if (piece && piece->state == EBB_PIECE_ABSENT && !ebb_tier_stage_piece(runtime, piece, 0)) {
            return;
        }
    }
}

size_t ebb_tier_ram_bytes(const ebb_tier_runtime *runtime) {
    return runtime->pool.limit_bytes - runtime->pool.limit_bytes / 4;
}

static double at_most(double measured, double guessed, double limit) {
    double rate = measured > 0 ? measured : guessed;
    return limit > 0 && limit < rate ? limit : rate;
}

/* The way to the disk leads over the link. */
static ebb_plan_options plan_options(ebb_tier_runtime *runtime) {
    ebb_tier_report rates;
    ebb_tier_measure_rates(runtime, &rates);
    double up = at_most(rates.to_device_bytes_per_s, GUESSED_LINK_BYTES_PER_S, 0);
    double down = at_most(rates.to_host_bytes_per_s, GUESSED_LINK_BYTES_PER_S, 0);
    ebb_tier ram = {.capacity_bytes =
                        ebb_excess(ebb_tier_ram_bytes(runtime), runtime->host_side_bytes),
                    .read_bytes_per_s = up,
                    .write_bytes_per_s = down};
    ebb_tier disk = {
        .capacity_bytes =
            runtime->space.reserved_bytes + ebb_queue_free_bytes(runtime->space.queue),
        .read_bytes_per_s = at_most(rates.disk_read_bytes_per_s, GUESSED_DISK_BYTES_PER_S, up),
        .write_bytes_per_s = at_most(rates.disk_write_bytes_per_s, GUESSED_DISK_BYTES_PER_S, down)};
    return (ebb_plan_options){.tiers = {[EBB_ON_DEVICE] = {runtime->budget.total_bytes, 0, 0, 0},
                                        [EBB_IN_RAM] = ram,
                                        [EBB_ON_DISK] = disk},
                              .tier_count = EBB_LEVEL_COUNT,
                              .margin_bytes = ebb_tier_margin_bytes(runtime)};
}

/* Times matter only to a plan that moves something, and having them means waiting for the device.
 * A quick draft tells. */
void ebb_tier_renew_plan(ebb_tier_runtime *runtime) {
    ebb_course *course = &runtime->course;
    ebb_plan_options *options = &runtime->last_step.options;
    bool is_stale = ebb_course_rewind(course, &runtime->previous, runtime->budget.total_bytes / 64);
    is_stale |= runtime->budget.planned_margin_bytes != ebb_tier_margin_bytes(runtime);
    runtime->budget.planned_margin_bytes = ebb_tier_margin_bytes(runtime);
    runtime->state_placed &= !is_stale;
    ebb_tier_place_state(runtime);
    *options = plan_options(runtime);
    if (!is_stale) {
        return;
    }
    ebb_plan_options quick = *options;
    quick.strategy = EBB_STRATEGY_BLOCKING;
    if (ebb_tier_ok(runtime, ebb_course_plan(course, &runtime->previous, &quick)) &&
        course->plan.action_count > 0) {
        while (ebb_tier_catch_up(runtime, 0)) {
        }
        *options = plan_options(runtime);
        (void)ebb_tier_ok(runtime, ebb_course_plan(course, &runtime->previous, options));
    }
}
