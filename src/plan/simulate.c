/* Replays a plan the way the scheduler follows it. A released piece keeps its memory until that
 * is wanted, and a fetch starts once it finds memory without waiting. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/list.h"
#include "base/numbers.h"
#include "plan/check.h"
#include "plan/link.h"
#include "plan/timeline.h"

#define MOST_STEPS 5
#define STEADY_SHARE 1e-4

typedef enum whereabouts {
    GONE,
    RESIDENT, /* or being read */
    LEAVING,  /* released, and perhaps still being written */
    SPARE,    /* released, and still in memory with a copy below */
    AWAY,
    WANTED, /* away, and waiting for memory to be read into */
    WHEREABOUTS_COUNT
} whereabouts;

/* A plan does not say which resident pieces start with a copy below. */
enum {
    NO_COPY = 0,
    UNKNOWN_COPY = EBB_MAX_TIERS
};

typedef struct piece_state {
    int64_t size_bytes;
    double tickets[2];
    ebb_link in_line;     /* that of its whereabouts, if that has one */
    const ebb_stay *stay; /* its latest in this step */
    whereabouts where;
    uint8_t copy_tier;
    uint8_t link; /* the one that its tickets are for */
} piece_state;

typedef struct simulation {
    const ebb_timeline *timeline;
    const ebb_plan_options *options;
    const ebb_plan *plan;
    piece_state *pieces;
    ebb_list lines[WHEREABOUTS_COUNT];
    ebb_tier_link links[EBB_MAX_TIERS];
    const piece_state *last_exposed[EBB_MAX_TIERS]; /* written last, of what the user can change */
    double ns_per_byte[EBB_MAX_TIERS][2];
    int64_t held_bytes[EBB_MAX_TIERS];
    int64_t limit_bytes; /* for the pieces in the first tier, at this point */
    int32_t point;
    size_t next_action;
    uint32_t next_stay;
    uint32_t next_death;
    double handling_ns; /* owed by this point */
    double step_ns;
    double stall_ns;
    ebb_forecast forecast;
} simulation;

static piece_state *oldest(simulation *sim, whereabouts where) {
    return EBB_ITEM(sim->lines[where].first, piece_state, in_line);
}

static bool is_released(whereabouts where) {
    return where == LEAVING || where == SPARE || where == AWAY;
}

static bool is_in_memory(whereabouts where) {
    return where == RESIDENT || where == LEAVING || where == SPARE;
}

static bool has_line(whereabouts where) {
    return where == LEAVING || where == SPARE || where == WANTED;
}

static void move_to(simulation *sim, piece_state *piece, whereabouts where) {
    if (has_line(piece->where)) {
        ebb_list_remove(&sim->lines[piece->where], &piece->in_line);
    }
    if (has_line(where)) {
        ebb_list_append(&sim->lines[where], &piece->in_line);
    }
    sim->held_bytes[0] += (is_in_memory(where) - is_in_memory(piece->where)) * piece->size_bytes;
    piece->where = where;
}

static void set_copy(simulation *sim, piece_state *piece, uint32_t tier) {
    if (piece->copy_tier != NO_COPY && piece->copy_tier != UNKNOWN_COPY) {
        sim->held_bytes[piece->copy_tier] -= piece->size_bytes;
    }
    if (tier != NO_COPY) {
        sim->held_bytes[tier] += piece->size_bytes;
    }
    piece->copy_tier = (uint8_t)tier;
}

static void pass_time(simulation *sim, double time_ns) {
    for (size_t tier = 1; tier < sim->options->tier_count; tier++) {
        ebb_link_run(&sim->links[tier], time_ns);
    }
    sim->step_ns += time_ns;
}

static double wait_ns(const simulation *sim, const piece_state *piece, ebb_direction direction) {
    return ebb_link_wait_ns(&sim->links[piece->link], direction, piece->tickets[direction]);
}

static void await(simulation *sim, const piece_state *piece, ebb_direction direction) {
    double time_ns = wait_ns(sim, piece, direction);
    if (time_ns > 0) {
        sim->stall_ns += time_ns;
        pass_time(sim, time_ns);
    }
}

static void start_transfer(simulation *sim, piece_state *piece, ebb_direction direction) {
    uint8_t tier = piece->copy_tier;
    double bytes = (double)piece->size_bytes;
    if (piece->link != tier) {
        piece->link = tier;
        piece->tickets[!direction] = 0;
    }
    piece->tickets[direction] =
        ebb_link_queue(&sim->links[tier], direction, bytes * sim->ns_per_byte[tier][direction]);
    sim->handling_ns += bytes * sim->options->tiers[tier].handling_ns_per_byte;
    *(direction == EBB_READ ? &sim->forecast.read_bytes : &sim->forecast.written_bytes) +=
        (uint64_t)piece->size_bytes;
    if (sim->options->strategy == EBB_STRATEGY_BLOCKING) {
        await(sim, piece, direction);
    }
}

/* Frees released pieces, the spare ones first, and says whether `bytes` more then fit. */
static bool make_room(simulation *sim, int64_t bytes, bool may_wait) {
    while (sim->held_bytes[0] + bytes > sim->limit_bytes) {
        piece_state *piece = oldest(sim, oldest(sim, SPARE) ? SPARE : LEAVING);
        if (!piece || (!may_wait && wait_ns(sim, piece, EBB_WRITE) > 0)) {
            return false;
        }
        await(sim, piece, EBB_WRITE);
        move_to(sim, piece, AWAY);
    }
    return true;
}

static void start_read(simulation *sim, piece_state *piece) {
    move_to(sim, piece, RESIDENT);
    start_transfer(sim, piece, EBB_READ);
}

static void start_wanted_reads(simulation *sim) {
    piece_state *piece;
    while ((piece = oldest(sim, WANTED)) && make_room(sim, piece->size_bytes, false)) {
        start_read(sim, piece);
    }
}

static ebb_status refuse(const simulation *sim, const piece_state *piece, const char *problem) {
    return ebb_fail(EBB_INVALID, "at point %d, piece %td %s", sim->point, piece - sim->pieces,
                    problem);
}

static bool is_in_use(const simulation *sim, const piece_state *piece) {
    return piece->stay && piece->stay->first < sim->point && sim->point < piece->stay->end;
}

static const ebb_traced_piece *facts_of(const simulation *sim, const piece_state *piece) {
    return &sim->timeline->trace->pieces[piece - sim->pieces];
}

/* For a released piece with a copy. An offloaded one leaves even if nobody wants its memory. */
static void set_aside(simulation *sim, piece_state *piece) {
    bool leaves = sim->options->strategy == EBB_STRATEGY_BLOCKING ||
                  facts_of(sim, piece)->placement == EBB_PLACE_OFFLOAD;
    move_to(sim, piece, leaves ? AWAY : SPARE);
}

static ebb_status start_eviction(simulation *sim, piece_state *piece, uint32_t tier) {
    if (piece->where != RESIDENT || (is_in_use(sim, piece) && piece->stay->dirties)) {
        return refuse(sim, piece, "is written out while it is absent or changing");
    }
    if (facts_of(sim, piece)->role != EBB_ROLE_ACTIVATION) {
        sim->last_exposed[tier] = piece;
    }
    set_copy(sim, piece, tier);
    start_transfer(sim, piece, EBB_WRITE);
    return EBB_OK;
}

static ebb_status release(simulation *sim, piece_state *piece, uint32_t tier) {
    if (piece->where != RESIDENT || is_in_use(sim, piece)) {
        return refuse(sim, piece, "is released while it is absent or in use");
    }
    if (piece->copy_tier != tier && piece->copy_tier != UNKNOWN_COPY) {
        return refuse(sim, piece, "is dropped unwritten");
    }
    set_copy(sim, piece, tier);
    if (wait_ns(sim, piece, EBB_WRITE) > 0) {
        move_to(sim, piece, LEAVING);
    } else {
        set_aside(sim, piece);
    }
    return EBB_OK;
}

static ebb_status start_fetch(simulation *sim, piece_state *piece, uint32_t tier) {
    if (!is_released(piece->where) || piece->copy_tier != tier) {
        return refuse(sim, piece, "is fetched from where it is not");
    }
    move_to(sim, piece, is_in_memory(piece->where) ? RESIDENT : WANTED);
    return EBB_OK;
}

/* Starts the read that a use cannot do without, ahead of any that are only wanted. */
static ebb_status demand(simulation *sim, piece_state *piece) {
    if (piece->where == WANTED) {
        make_room(sim, piece->size_bytes, true);
        start_read(sim, piece);
    }
    return piece->where == RESIDENT ? EBB_OK : refuse(sim, piece, "is needed but absent");
}

static ebb_status act(simulation *sim, const ebb_action *action) {
    if (action->piece >= sim->timeline->trace->piece_count || action->tier == 0 ||
        action->tier >= sim->options->tier_count) {
        return ebb_fail(EBB_INVALID, "action %zu names no piece or lower tier", sim->next_action);
    }
    piece_state *piece = &sim->pieces[action->piece];
    switch (action->kind) {
    case EBB_START_EVICTION:
        return start_eviction(sim, piece, action->tier);
    case EBB_RELEASE:
        return release(sim, piece, action->tier);
    case EBB_START_FETCH:
        return start_fetch(sim, piece, action->tier);
    default:
        return refuse(sim, piece, "has an action of an unknown kind");
    }
}

static void discard_dead(simulation *sim) {
    const ebb_timeline *timeline = sim->timeline;
    for (; sim->next_death < timeline->death_count; sim->next_death++) {
        const ebb_stay *stay = &timeline->stays[timeline->deaths[sim->next_death]];
        if (ebb_wrap(stay->until, timeline->point_count) != sim->point) {
            break;
        }
        move_to(sim, &sim->pieces[stay->piece], GONE);
        set_copy(sim, &sim->pieces[stay->piece], NO_COPY);
    }
}

static ebb_status run_actions(simulation *sim) {
    const ebb_plan *plan = sim->plan;
    for (; sim->next_action < plan->action_count &&
           plan->actions[sim->next_action].point == (uint32_t)sim->point;
         sim->next_action++) {
        EBB_TRY(act(sim, &plan->actions[sim->next_action]));
    }
    return EBB_OK;
}

static ebb_status begin_stays(simulation *sim) {
    const ebb_timeline *timeline = sim->timeline;
    for (; sim->next_stay < timeline->stay_count &&
           timeline->stays[sim->next_stay].first == sim->point;
         sim->next_stay++) {
        const ebb_stay *stay = &timeline->stays[sim->next_stay];
        piece_state *piece = &sim->pieces[stay->piece];
        piece->stay = stay;
        if (stay->creates) {
            move_to(sim, piece, RESIDENT);
            piece->tickets[EBB_READ] = piece->tickets[EBB_WRITE] = 0;
        } else if (stay->end > stay->first) {
            EBB_TRY(demand(sim, piece));
        }
    }
    return EBB_OK;
}

static void await_stays(simulation *sim, uint32_t first_stay) {
    for (uint32_t i = first_stay; i < sim->next_stay; i++) {
        const ebb_stay *stay = &sim->timeline->stays[i];
        piece_state *piece = &sim->pieces[stay->piece];
        await(sim, piece, EBB_READ);
        if (stay->dirties) {
            await(sim, piece, EBB_WRITE);
            set_copy(sim, piece, NO_COPY);
        }
    }
}

static void note_peaks(simulation *sim, uint64_t unmovable_bytes) {
    for (size_t tier = 0; tier < sim->options->tier_count; tier++) {
        uint64_t bytes = (uint64_t)sim->held_bytes[tier] + (tier == 0 ? unmovable_bytes : 0);
        sim->forecast.peak_bytes[tier] = ebb_max(sim->forecast.peak_bytes[tier], bytes);
    }
}

static uint64_t whole_ns(double time_ns) {
    return time_ns < 0x1p63 ? (uint64_t)(time_ns + 0.5) : UINT64_MAX;
}

static void collect_writes(simulation *sim) {
    piece_state *piece;
    while ((piece = oldest(sim, LEAVING)) && wait_ns(sim, piece, EBB_WRITE) == 0) {
        set_aside(sim, piece);
    }
}

static void settle_writes(simulation *sim) {
    for (size_t tier = 1; tier < sim->options->tier_count; tier++) {
        if (sim->last_exposed[tier]) {
            await(sim, sim->last_exposed[tier], EBB_WRITE);
            sim->last_exposed[tier] = NULL;
        }
    }
}

static ebb_status run_point(simulation *sim) {
    const ebb_point *point = &sim->timeline->trace->points[sim->point];
    uint32_t first_stay = sim->next_stay;
    sim->limit_bytes = ebb_plan_limit_bytes(sim->options) - (int64_t)point->unmovable_bytes;
    sim->handling_ns = 0;
    double earlier_stall_ns = sim->stall_ns;

    discard_dead(sim);
    collect_writes(sim);
    EBB_TRY(run_actions(sim));
    EBB_TRY(begin_stays(sim));
    make_room(sim, 0, true);
    start_wanted_reads(sim);
    await_stays(sim, first_stay);
    start_wanted_reads(sim);
    note_peaks(sim, point->unmovable_bytes);
    pass_time(sim, (double)point->compute_ns + sim->handling_ns);
    if (ebb_user_runs_before(sim->timeline, ebb_wrap(sim->point + 1, sim->timeline->point_count))) {
        settle_writes(sim);
    }
    sim->forecast.phase_stall_ns[point->phase] += whole_ns(sim->stall_ns - earlier_stall_ns);
    return EBB_OK;
}

static uint8_t tier_of(const piece_state *piece) {
    if (piece->where == GONE) {
        return EBB_NOWHERE;
    }
    return is_released(piece->where) ? piece->copy_tier : 0;
}

static ebb_status check_end_of_step(simulation *sim) {
    if (sim->next_action < sim->plan->action_count) {
        return ebb_fail(EBB_INVALID, "action %zu is out of order or outside the step",
                        sim->next_action);
    }
    sim->point = 0;
    sim->next_death = 0;
    discard_dead(sim);
    for (size_t i = 0; i < sim->timeline->trace->piece_count; i++) {
        if (tier_of(&sim->pieces[i]) != sim->plan->start_tiers[i]) {
            return refuse(sim, &sim->pieces[i], "does not end the step where it starts it");
        }
        sim->pieces[i].stay = NULL;
    }
    return EBB_OK;
}

static ebb_status run_step(simulation *sim) {
    sim->forecast = (ebb_forecast){0};
    sim->step_ns = sim->stall_ns = 0;
    sim->next_action = sim->next_stay = sim->next_death = 0;
    for (sim->point = 0; sim->point < sim->timeline->point_count; sim->point++) {
        EBB_TRY(run_point(sim));
    }
    return check_end_of_step(sim);
}

static ebb_status set_up(simulation *sim) {
    const ebb_trace *trace = sim->timeline->trace;
    sim->links[1].is_duplex = sim->options->has_duplex_link;
    for (size_t tier = 1; tier < sim->options->tier_count; tier++) {
        sim->ns_per_byte[tier][EBB_READ] = 1e9 / sim->options->tiers[tier].read_bytes_per_s;
        sim->ns_per_byte[tier][EBB_WRITE] = 1e9 / sim->options->tiers[tier].write_bytes_per_s;
    }
    for (size_t i = 0; i < trace->piece_count; i++) {
        piece_state *piece = &sim->pieces[i];
        uint8_t tier = sim->plan->start_tiers[i];
        piece->size_bytes = (int64_t)trace->pieces[i].size_bytes;
        if (tier == 0) {
            move_to(sim, piece, RESIDENT);
            piece->copy_tier = UNKNOWN_COPY;
        } else if (tier < sim->options->tier_count) {
            move_to(sim, piece, AWAY);
            set_copy(sim, piece, tier);
        } else if (tier != EBB_NOWHERE) {
            return refuse(sim, piece, "starts in a tier that does not exist");
        }
    }
    return EBB_OK;
}

static double backlog_ns(const simulation *sim) {
    double sum_ns = 0;
    for (size_t tier = 1; tier < sim->options->tier_count; tier++) {
        sum_ns += ebb_link_backlog_ns(&sim->links[tier], EBB_READ) +
                  ebb_link_backlog_ns(&sim->links[tier], EBB_WRITE);
    }
    return sum_ns;
}

/* The first step only fills the lines and finds the copies. The one that counts leaves the next as
 * much work as it was left itself. */
static ebb_status run_to_steady_state(simulation *sim, ebb_forecast *forecast) {
    EBB_TRY(set_up(sim));
    EBB_TRY(run_step(sim));
    for (int step = 1; step < MOST_STEPS; step++) {
        double inherited_ns = backlog_ns(sim);
        EBB_TRY(run_step(sim));
        if (fabs(backlog_ns(sim) - inherited_ns) <= STEADY_SHARE * sim->step_ns) {
            break;
        }
    }
    *forecast = sim->forecast;
    forecast->step_ns = whole_ns(sim->step_ns);
    forecast->stall_ns = whole_ns(sim->stall_ns);
    return EBB_OK;
}

ebb_status ebb_simulate_timeline(const ebb_timeline *timeline, const ebb_plan_options *options,
                                 const ebb_plan *plan, ebb_forecast *forecast) {
    simulation sim = {.timeline = timeline, .options = options, .plan = plan};
    piece_state *pieces = calloc(timeline->trace->piece_count + 1, sizeof *pieces);
    if (!pieces) {
        return ebb_out_of_memory("the simulation");
    }
    sim.pieces = pieces;
    ebb_status status = run_to_steady_state(&sim, forecast);
    free(pieces);
    return status;
}

ebb_status ebb_simulate(const ebb_trace *trace, const ebb_plan_options *options,
                        const ebb_plan *plan, ebb_forecast *forecast) {
    *forecast = (ebb_forecast){0};
    EBB_TRY(ebb_check_plan_options(options));
    if (!plan || !plan->start_tiers || (plan->action_count && !plan->actions)) {
        return ebb_fail(EBB_INVALID, "the plan is empty");
    }
    ebb_timeline timeline;
    EBB_TRY(ebb_timeline_build(trace, &timeline));
    ebb_status status = ebb_simulate_timeline(&timeline, options, plan, forecast);
    ebb_pile_free(&timeline.pile);
    return status;
}
