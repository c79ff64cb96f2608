/* Collects the caller's offers to recompute, and has the planner choose among them. What has been
 * chosen is in no later trace, so choices add up, until memory has been ample for a while. */
#include <stdlib.h>

#include "plan/resting.h"
#include "sched/internal.h"

enum {
    SHORTEST_PAUSE_STEPS = 16,
    LONGEST_PAUSE_STEPS = 1024,
    LEAST_PATIENCE_STEPS = 16
};

static bool wants_offers(const ebb_sched *sched) {
    bool moves = !sched->progress.exists || sched->progress.plan.action_count > 0;
    return sched->is_open && moves && !sched->rest.is_on && sched->steps >= sched->choice.next_step;
}

size_t ebb_sched_next_point(ebb_sched *sched) {
    ebb_sched_lock(sched);
    size_t point = sched->tracer.points.count;
    (void)ebb_sched_unlock(sched, EBB_OK);
    return point;
}

/* An activation's block has the name of the point that first saved it. */
static uint32_t saved_at(const ebb_tracer *tracer, uint64_t block_name) {
    return (uint32_t)ebb_map_get(&tracer->point_by_name, block_name);
}

static void take_offer(ebb_sched *sched, const ebb_offer *offer) {
    ebb_tracer *tracer = &sched->tracer;
    size_t end = tracer->points.count;
    size_t first = offer->made ? (size_t)saved_at(tracer, offer->made->span.block->name) - 1
                               : offer->first_point;
    const ebb_region *earlier = tracer->regions.items;
    bool is_new = offer->made ? first + 1 == end : first < end;
    /* Of reruns that lie inside each other, the inner ones come first, and stand. */
    for (size_t i = tracer->regions.count;
         !offer->made && i-- > 0 && earlier[i].last_point >= first;) {
        is_new &= !earlier[i].is_rerun;
    }
    if (!is_new) {
        return;
    }
    ebb_region region = {.key = offer->key,
                         .first_point = (uint32_t)first,
                         .last_point = (uint32_t)end - 1,
                         .is_rerun = !offer->made,
                         .kept_bytes = offer->kept_bytes,
                         .cost_ns = offer->cost_ns,
                         .scratch_bytes = offer->scratch_bytes};
    for (size_t i = 0, count = 0; i < EBB_MOST_SOURCES; i++) {
        region.sources[count] =
            offer->sources[i] ? saved_at(tracer, offer->sources[i]->span.block->name) : 0;
        count += region.sources[count] > 0;
    }
    ebb_tracer_add_region(tracer, &region);
}

void ebb_sched_offer(ebb_sched *sched, const ebb_offer *offer) {
    ebb_sched_lock(sched);
    if (ebb_is_tracing(sched) && sched->activity == EBB_FORWARD && !sched->tracer.spoiled &&
        offer->key) {
        take_offer(sched, offer);
    }
    (void)ebb_sched_unlock(sched, EBB_OK);
}

/* A plan from before the choice still has this point, with its actions and the growth after it. */
ebb_status ebb_sched_skip_save(ebb_sched *sched, void *stream) {
    ebb_sched_lock(sched);
    uint64_t key = ebb_hash(EBB_POINT_SAVE, sched->anchor);
    uint64_t name = ebb_is_tracing(sched) ? ebb_tracer_take_name(&sched->tracer, key) : 0;
    if (!name || !ebb_map_get(&sched->previous.point_by_name, name)) {
        return ebb_sched_unlock(sched, EBB_OK);
    }
    if (ebb_begin_call(sched, stream)) {
        ebb_follow_plan(sched, name);
        (void)ebb_sched_make_room(sched, 0, EBB_REACH_ALL);
        ebb_sched_keep_moving(sched);
    }
    return ebb_sched_leave(sched, EBB_OK);
}

void ebb_sched_note_recomputed(ebb_sched *sched, size_t size_bytes) {
    ebb_sched_lock(sched);
    sched->choice.total_bytes += size_bytes;
    sched->choice.step_bytes += size_bytes;
    if (ebb_is_tracing(sched) && ebb_tracer_point(&sched->tracer)) {
        ebb_sample *samples = sched->tracer.samples.items;
        samples[sched->tracer.samples.count - 1].recomputed_bytes += size_bytes;
    }
    (void)ebb_sched_unlock(sched, EBB_OK);
}

size_t ebb_sched_choices(ebb_sched *sched, uint64_t *keys, size_t capacity, bool *offers) {
    ebb_sched_lock(sched);
    const ebb_map *chosen = &sched->choice.keys;
    size_t count = 0;
    for (size_t i = 0; i < chosen->capacity; i++) {
        if (chosen->entries[i].key && count++ < capacity) {
            keys[count - 1] = chosen->entries[i].key;
        }
    }
    *offers = sched->choice.has_asked = wants_offers(sched);
    (void)ebb_sched_unlock(sched, EBB_OK);
    return count;
}

/* A failure only leaves things as they are. */
static void choose_more(ebb_sched *sched) {
    const ebb_tracer *last = &sched->previous;
    const ebb_piece_name *names = last->piece_names.items;
    ebb_trace trace = ebb_tracer_trace(last);
    uint32_t *points = calloc(trace.piece_count + 1, sizeof *points);
    bool *chosen = calloc(last->regions.count, sizeof *chosen);
    ebb_regions regions = {last->regions.items, last->regions.count, points, ebb_hook_ns(&trace),
                           sched->memory->needs_notice};
    for (size_t i = 0; points && i < trace.piece_count; i++) {
        points[i] =
            trace.pieces[i].role == EBB_ROLE_ACTIVATION ? saved_at(last, names[i].block) : 0;
    }
    bool has_chosen =
        points && chosen && ebb_choose_regions(&trace, &sched->options, &regions, chosen) == EBB_OK;
    for (size_t i = 0; has_chosen && i < regions.count; i++) {
        (void)(chosen[i] && ebb_map_put(&sched->choice.keys, regions.items[i].key, 1));
    }
    free(chosen);
    free(points);
}

void ebb_forget_choices(ebb_sched *sched) {
    ebb_choice *choice = &sched->choice;
    ebb_map_free(&choice->keys);
    choice->next_step = choice->pause_steps = choice->ample_steps = 0;
    sched->rest.is_allowed = false;
}

/* Each time that memory turns out to be short again, it must be ample for longer. */
static void reconsider(ebb_sched *sched, size_t peak_bytes) {
    ebb_choice *choice = &sched->choice;
    bool is_ample = choice->keys.count > 0 && !ebb_sched_is_pressed(sched) &&
                    peak_bytes + choice->step_bytes <= ebb_planned_limit_bytes(sched);
    choice->ample_steps = is_ample ? choice->ample_steps + 1 : 0;
    if (choice->ample_steps >= LEAST_PATIENCE_STEPS + choice->patience_steps) {
        choice->patience_steps += choice->ample_steps;
        ebb_forget_choices(sched);
    }
}

void ebb_renew_choices(ebb_sched *sched, size_t peak_bytes) {
    ebb_choice *choice = &sched->choice;
    size_t count = choice->keys.count;
    if (choice->has_asked && wants_offers(sched)) {
        if (sched->previous.regions.count > 0) {
            EBB_TELL_MEMORY(catch_up, sched);
            choose_more(sched);
        }
        /* The first step is like no other, so the second has its say at once. */
        size_t pause_steps =
            ebb_min(4 * choice->pause_steps + SHORTEST_PAUSE_STEPS, LONGEST_PAUSE_STEPS);
        choice->pause_steps = sched->steps > 0 ? pause_steps : 0;
        choice->next_step = sched->steps + 1 + choice->pause_steps;
    }
    reconsider(sched, peak_bytes);
    choice->is_new = choice->keys.count > count;
    sched->rest.is_allowed &= !choice->is_new;
    choice->step_bytes = 0;
    choice->has_asked = false;
}
