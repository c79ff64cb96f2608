#include "plan/resting.h"

#include <math.h>

#include "base/error.h"
#include "base/numbers.h"
#include "plan/check.h"
#include "plan/timeline.h"

ebb_status ebb_find_demand(const ebb_trace *trace, uint64_t *demand_bytes, uint64_t *state_bytes) {
    ebb_traced_piece *pieces = malloc((trace->piece_count + 1) * sizeof *pieces);
    if (!pieces) {
        return ebb_out_of_memory("the plan");
    }
    *state_bytes = 0;
    for (size_t i = 0; i < trace->piece_count; i++) {
        pieces[i] = trace->pieces[i];
        if (pieces[i].role == EBB_ROLE_OPTIMIZER && pieces[i].placement == EBB_PLACE_PLANNED) {
            *state_bytes += pieces[i].size_bytes;
            pieces[i].size_bytes = 0;
        }
    }
    ebb_trace stateless = *trace;
    stateless.pieces = pieces;
    ebb_timeline timeline;
    ebb_status status = ebb_timeline_build(&stateless, &timeline);
    if (status == EBB_OK) {
        for (size_t i = 0; i < trace->point_count; i++) {
            demand_bytes[i] = (uint64_t)(timeline.pinned_bytes[i] + timeline.idle_bytes[i]);
        }
        ebb_pile_free(&timeline.pile);
    }
    free(pieces);
    return status;
}

/* The largest tensors that come and go fit no gap in the cache of a device's allocator. */
static uint64_t cache_bytes(const ebb_trace *trace) {
    uint64_t most_bytes = 0;
    uint64_t least_bytes = UINT64_MAX;
    for (size_t i = 0; i < trace->point_count; i++) {
        most_bytes = ebb_max(most_bytes, trace->points[i].unmovable_bytes);
        least_bytes = ebb_min(least_bytes, trace->points[i].unmovable_bytes);
    }
    return (most_bytes - least_bytes) / 3 * 2;
}

static size_t end_of_backward(const ebb_trace *trace) {
    size_t end = trace->point_count;
    while (end > 0 && trace->points[end - 1].phase != EBB_PHASE_BACKWARD) {
        end--;
    }
    return end;
}

/* The state starts to leave with the step, and to come back as soon as there is room. */
static bool simulate(const ebb_trace *trace, const ebb_plan_options *options, uint64_t hook_ns,
                     const uint64_t *demand_bytes, uint64_t state_bytes, ebb_forecast *forecast) {
    const ebb_tier *below = &options->tiers[1];
    uint64_t room_bytes = ebb_excess((uint64_t)ebb_plan_limit_bytes(options), cache_bytes(trace));
    size_t end = end_of_backward(trace);
    double now_ns = 0;
    double late_out_ns = 0;
    double all_back_ns = 0;
    double late_back_ns = 0;
    uint64_t most_away_bytes = 0;
    for (size_t i = 0; i < trace->point_count; i++) {
        uint64_t away_bytes = ebb_excess(demand_bytes[i] + state_bytes, room_bytes);
        if (demand_bytes[i] > room_bytes || (i + 1 >= end && away_bytes > 0)) {
            return false;
        }
        most_away_bytes = ebb_max(most_away_bytes, away_bytes);
        late_out_ns =
            fmax(late_out_ns, 1e9 * (double)away_bytes / below->write_bytes_per_s - now_ns);
        now_ns += (double)ebb_excess(trace->points[i].compute_ns, hook_ns);
        all_back_ns =
            fmax(all_back_ns, now_ns + 1e9 * (double)away_bytes / below->read_bytes_per_s);
        late_back_ns = i < end ? all_back_ns - now_ns : late_back_ns;
    }
    *forecast = (ebb_forecast){.step_ns = (uint64_t)(now_ns + late_out_ns + late_back_ns),
                               .stall_ns = (uint64_t)(late_out_ns + late_back_ns),
                               .read_bytes = most_away_bytes,
                               .written_bytes = most_away_bytes};
    return most_away_bytes <= below->capacity_bytes;
}

bool ebb_predict_rest(const ebb_trace *trace, const ebb_plan_options *options, uint64_t hook_ns,
                      ebb_forecast *forecast) {
    uint64_t *demand_bytes = calloc(trace->point_count + 1, sizeof *demand_bytes);
    uint64_t state_bytes = 0;
    bool fits = demand_bytes && ebb_find_demand(trace, demand_bytes, &state_bytes) == EBB_OK &&
                simulate(trace, options, hook_ns, demand_bytes, state_bytes, forecast);
    free(demand_bytes);
    return fits;
}

static int shorter_first(const void *left, const void *right) {
    return (*(const uint64_t *)left > *(const uint64_t *)right) -
           (*(const uint64_t *)left < *(const uint64_t *)right);
}

/* Many points compute nothing, as between two inputs of one operator. On a device that the host
 * keeps ahead of, those take no time at all. */
uint64_t ebb_hook_ns(const ebb_trace *trace) {
    uint64_t *times_ns = calloc(trace->point_count + 1, sizeof *times_ns);
    if (!times_ns) {
        return 0;
    }
    for (size_t i = 0; i < trace->point_count; i++) {
        times_ns[i] = trace->points[i].compute_ns;
    }
    qsort(times_ns, trace->point_count, sizeof *times_ns, shorter_first);
    uint64_t hook_ns = times_ns[trace->point_count / 3];
    free(times_ns);
    return hook_ns;
}
