#include "plan/remedy.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "plan/check.h"
#include "plan/reorder.h"

/* Of the step. Less is lost in the noise of a trace. */
#define LEAST_SAVED_SHARE 0.02
/* A dearer remedy must save this many times as much as a cheaper one. */
#define DEARER_FACTOR 1.25

ebb_status ebb_predict(const ebb_trace *trace, const ebb_plan_options *options,
                       ebb_forecast *forecast) {
    ebb_plan plan;
    EBB_TRY(ebb_plan_make(trace, options, &plan));
    ebb_status status = ebb_simulate(trace, options, &plan, forecast);
    ebb_plan_free(&plan);
    return status;
}

static ebb_status predict_reordered(const ebb_trace *trace, const ebb_plan_options *options,
                                    ebb_update_place place, ebb_forecast *forecast) {
    ebb_reordered changed;
    EBB_TRY(ebb_reorder_updates(trace, place, &changed));
    ebb_status status = ebb_predict(&changed.trace, options, forecast);
    ebb_pile_free(&changed.pile);
    return status;
}

static ebb_status predict_smaller_state(const ebb_trace *trace, const ebb_plan_options *options,
                                        double saving, ebb_forecast *forecast) {
    ebb_traced_piece *pieces = malloc((trace->piece_count + 1) * sizeof *pieces);
    if (!pieces) {
        return ebb_out_of_memory("the changed trace");
    }
    for (size_t i = 0; i < trace->piece_count; i++) {
        pieces[i] = trace->pieces[i];
        if (pieces[i].role == EBB_ROLE_OPTIMIZER) {
            pieces[i].size_bytes -= (uint64_t)(saving * (double)pieces[i].size_bytes);
        }
    }
    ebb_trace changed = *trace;
    changed.pieces = pieces;
    ebb_status status = ebb_predict(&changed, options, forecast);
    free(pieces);
    return status;
}

static bool has_one_backward(const ebb_trace *trace) {
    size_t count = 0;
    bool is_inside = false;
    for (size_t i = 0; i < trace->point_count; i++) {
        bool is_backward = trace->points[i].phase == EBB_PHASE_BACKWARD;
        count += is_backward && !is_inside;
        is_inside = is_backward;
    }
    return count == 1;
}

static uint64_t room_bytes(const ebb_trace *trace, const ebb_tier *tier) {
    uint64_t least_bytes = UINT64_MAX;
    for (size_t i = 0; i < trace->point_count; i++) {
        least_bytes = ebb_min(least_bytes, trace->points[i].unmovable_bytes);
    }
    return ebb_excess((uint64_t)ebb_tier_bytes(tier), least_bytes);
}

static uint64_t grow(ebb_tier *tier, uint64_t wanted_bytes, uint64_t spare_bytes) {
    uint64_t added_bytes = ebb_min(wanted_bytes, spare_bytes);
    tier->capacity_bytes = (uint64_t)ebb_tier_bytes(tier) + added_bytes;
    return added_bytes;
}

/* The way to a third tier leads over the second one's link. */
static void speed_up_disk(ebb_plan_options *options) {
    ebb_tier *disk = &options->tiers[options->tier_count - 1];
    disk->read_bytes_per_s *= 2;
    disk->write_bytes_per_s *= 2;
    disk->read_bytes_per_s = fmin(disk->read_bytes_per_s, options->tiers[1].read_bytes_per_s);
    disk->write_bytes_per_s = fmin(disk->write_bytes_per_s, options->tiers[1].write_bytes_per_s);
}

/* Leaves the forecast alone if the remedy is not allowed. */
static ebb_status try_remedy(const ebb_trace *trace, ebb_plan_options options,
                             const ebb_remedy_limits *limits, ebb_prescription *tried,
                             ebb_forecast *forecast) {
    ebb_tier *tiers = options.tiers;
    switch (tried->remedy) {
    case EBB_OVERLAP:
        return limits->may_overlap
                   ? predict_reordered(trace, &options, EBB_BEFORE_FIRST_USE, forecast)
                   : EBB_OK;
    case EBB_UPDATE_IN_BACKWARD:
        return limits->may_update_in_backward && has_one_backward(trace)
                   ? predict_reordered(trace, &options, EBB_AFTER_GRADIENT, forecast)
                   : EBB_OK;
    case EBB_MORE_MEMORY:
        tried->added_bytes = grow(&tiers[0], room_bytes(trace, &tiers[0]), limits->spare_bytes[0]);
        break;
    case EBB_MORE_RAM:
        if (options.tier_count < 3) {
            return EBB_OK;
        }
        tried->added_bytes =
            grow(&tiers[1], (uint64_t)ebb_tier_bytes(&tiers[1]), limits->spare_bytes[1]);
        break;
    case EBB_SMALLER_STATE:
        return limits->state_saving > 0
                   ? predict_smaller_state(trace, &options, limits->state_saving, forecast)
                   : EBB_OK;
    default:
        speed_up_disk(&options);
    }
    return ebb_predict(trace, &options, forecast);
}

static bool does_not_fit(ebb_status status) {
    return status == EBB_OVER_BUDGET || status == EBB_DISK_FULL;
}

ebb_status ebb_find_remedy(const ebb_trace *trace, const ebb_plan_options *options,
                           const ebb_remedy_limits *limits, ebb_prescription *best) {
    *best = (ebb_prescription){.remedy = EBB_NO_REMEDY};
    ebb_forecast unchanged;
    ebb_status status = ebb_predict(trace, options, &unchanged);
    if (status != EBB_OK) {
        return does_not_fit(status) ? EBB_OK : status;
    }
    best->step_ns = best->changed_step_ns = unchanged.step_ns;
    double saving_to_beat_ns = LEAST_SAVED_SHARE * (double)unchanged.step_ns;
    for (ebb_remedy remedy = 0; remedy < EBB_NO_REMEDY && unchanged.stall_ns > 0; remedy++) {
        ebb_prescription tried = {.remedy = remedy, .step_ns = unchanged.step_ns};
        ebb_forecast forecast = unchanged;
        status = try_remedy(trace, *options, limits, &tried, &forecast);
        if (does_not_fit(status)) {
            continue;
        }
        EBB_TRY(status);
        tried.changed_step_ns = forecast.step_ns;
        double saved_ns = (double)ebb_excess(unchanged.step_ns, forecast.step_ns);
        if (saved_ns > saving_to_beat_ns) {
            *best = tried;
            saving_to_beat_ns = DEARER_FACTOR * saved_ns;
        }
    }
    return EBB_OK;
}
