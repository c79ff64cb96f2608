#include "plan/check.h"

#include <math.h>

#include "base/error.h"

#define MAX_COUNT ((size_t)1 << 28)
#define MAX_SUM ((uint64_t)1 << 59)

static bool add_within_limit(uint64_t *sum, uint64_t value) {
    if (value > MAX_SUM - *sum) {
        return false;
    }
    *sum += value;
    return true;
}

static ebb_status check_points(const ebb_trace *trace) {
    uint64_t step_ns = 0;
    for (size_t i = 0; i < trace->point_count; i++) {
        const ebb_point *point = &trace->points[i];
        if ((unsigned)point->phase >= EBB_PHASE_COUNT) {
            return ebb_fail(EBB_INVALID, "point %zu has an unknown phase", i);
        }
        if (!add_within_limit(&step_ns, point->compute_ns) || point->unmovable_bytes > MAX_SUM) {
            return ebb_fail(EBB_INVALID, "point %zu has an absurd time or size", i);
        }
    }
    return EBB_OK;
}

static ebb_status check_pieces(const ebb_trace *trace) {
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < trace->piece_count; i++) {
        const ebb_traced_piece *piece = &trace->pieces[i];
        if ((unsigned)piece->role >= EBB_ROLE_COUNT ||
            (unsigned)piece->placement > EBB_PLACE_OFFLOAD) {
            return ebb_fail(EBB_INVALID, "piece %zu has an unknown role or placement", i);
        }
        if (!add_within_limit(&total_bytes, piece->size_bytes)) {
            return ebb_fail(EBB_INVALID, "piece %zu has an absurd size", i);
        }
    }
    return EBB_OK;
}

static ebb_status check_uses(const ebb_trace *trace) {
    uint64_t used_bytes = 0;
    for (size_t i = 0; i < trace->use_count; i++) {
        const ebb_use *use = &trace->uses[i];
        if (use->piece >= trace->piece_count) {
            return ebb_fail(EBB_INVALID, "use %zu names piece %u, of %zu", i, use->piece,
                            trace->piece_count);
        }
        if ((unsigned)use->access > EBB_ACCESS_DISCARD) {
            return ebb_fail(EBB_INVALID, "use %zu has an unknown access", i);
        }
        if (use->first_point > use->last_point || use->last_point >= trace->point_count) {
            return ebb_fail(EBB_INVALID, "use %zu spans points %u to %u, of %zu", i,
                            use->first_point, use->last_point, trace->point_count);
        }
        if (use->fetch_point > trace->point_count) {
            return ebb_fail(EBB_INVALID, "use %zu is fetched outside the step", i);
        }
        if (i > 0 && use->first_point < use[-1].first_point) {
            return ebb_fail(EBB_INVALID, "use %zu is not sorted by its first point", i);
        }
        if (!add_within_limit(&used_bytes, trace->pieces[use->piece].size_bytes)) {
            return ebb_fail(EBB_INVALID, "the uses up to %zu touch an absurd size", i);
        }
    }
    return EBB_OK;
}

ebb_status ebb_check_trace(const ebb_trace *trace) {
    if (!trace || trace->point_count == 0) {
        return ebb_fail(EBB_INVALID, "the trace has no points");
    }
    if (trace->point_count > MAX_COUNT || trace->piece_count > MAX_COUNT ||
        trace->use_count > MAX_COUNT) {
        return ebb_fail(EBB_INVALID, "the trace has over %zu points, pieces or uses", MAX_COUNT);
    }
    if (!trace->points || (trace->piece_count && !trace->pieces) ||
        (trace->use_count && !trace->uses)) {
        return ebb_fail(EBB_INVALID, "the trace lacks its points, pieces or uses");
    }
    EBB_TRY(check_points(trace));
    EBB_TRY(check_pieces(trace));
    return check_uses(trace);
}

static bool is_rate(double bytes_per_s) {
    return isfinite(bytes_per_s) && bytes_per_s >= 1;
}

ebb_status ebb_check_plan_options(const ebb_plan_options *options) {
    if (!options || options->tier_count == 0 || options->tier_count > EBB_MAX_TIERS) {
        return ebb_fail(EBB_INVALID, "a plan takes 1 to %d tiers", EBB_MAX_TIERS);
    }
    if ((unsigned)options->strategy > EBB_STRATEGY_BLOCKING) {
        return ebb_fail(EBB_INVALID, "unknown strategy %d", (int)options->strategy);
    }
    for (size_t i = 1; i < options->tier_count; i++) {
        const ebb_tier *tier = &options->tiers[i];
        if (!is_rate(tier->read_bytes_per_s) || !is_rate(tier->write_bytes_per_s)) {
            return ebb_fail(EBB_INVALID, "tier %zu needs finite rates of 1 byte/s or more", i);
        }
        if (!(tier->handling_ns_per_byte >= 0 && tier->handling_ns_per_byte <= 1e9)) {
            return ebb_fail(EBB_INVALID, "tier %zu has an absurd handling time", i);
        }
    }
    return EBB_OK;
}

int64_t ebb_tier_bytes(const ebb_tier *tier) {
    return (int64_t)(tier->capacity_bytes < 4 * MAX_SUM ? tier->capacity_bytes : 4 * MAX_SUM);
}

int64_t ebb_plan_limit_bytes(const ebb_plan_options *options) {
    int64_t capacity_bytes = ebb_tier_bytes(&options->tiers[0]);
    return options->margin_bytes < (uint64_t)capacity_bytes
               ? capacity_bytes - (int64_t)options->margin_bytes
               : 0;
}
