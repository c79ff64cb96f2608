/* Any trace is refused by name, or gets a plan that the simulator accepts. */
#include <math.h>

#include "fuzz.h"
#include "plan/plan.h"
#include "plan/reorder.h"

enum {
    MOST_ITEMS = 16,
    USUAL = 240 /* a byte from here on picks an odd value */
};

/* Mostly below `limit`, and now and then at an edge. */
static uint64_t number(fuzz_input *input, uint64_t limit) {
    uint8_t byte = fuzz_byte(input);
    if (byte < UINT8_MAX - 1) {
        return limit > USUAL ? byte % USUAL * (limit / USUAL) : byte % (limit + !limit);
    }
    byte = fuzz_byte(input);
    return (byte & 128 ? limit : (uint64_t)1 << (byte % 64)) - (byte >> 6 & 1);
}

static uint64_t amount(fuzz_input *input, uint64_t scale) {
    return number(input, USUAL) * scale;
}

static double rate(fuzz_input *input) {
    const double odd[] = {0, 1, 0.5, -1, 1e-300, 1e18, 1e308, INFINITY, NAN};
    uint8_t byte = fuzz_byte(input);
    return byte < USUAL ? (byte + 1) * 1e7 : odd[byte % (sizeof odd / sizeof *odd)];
}

/* Half of the inputs have all their sizes, or all their times, near what the checks allow. */
static uint64_t scale(fuzz_input *input) {
    uint8_t byte = fuzz_byte(input);
    return (uint64_t)1 << (byte & 1 ? 40 + byte % 13 : byte % 24);
}

static void plan_and_replay(const ebb_trace *trace, const ebb_plan_options *options) {
    ebb_plan plan;
    ebb_forecast forecast;
    ebb_status status = ebb_plan_make(trace, options, &plan);
    if (status == EBB_OK) {
        fuzz_require(ebb_simulate(trace, options, &plan, &forecast) == EBB_OK, "a bad plan");
        fuzz_require(forecast.stall_ns <= forecast.step_ns, "more stall than step");
        ebb_plan_free(&plan);
    } else {
        fuzz_require(status == EBB_INVALID || status == EBB_OVER_BUDGET || status == EBB_DISK_FULL,
                     "an unexpected refusal");
    }
}

static void reorder(const ebb_trace *trace, ebb_update_place place) {
    ebb_reordered changed;
    ebb_need need;
    fuzz_require(ebb_reorder_updates(trace, place, &changed) == EBB_OK, "a refused reordering");
    fuzz_require(ebb_plan_need(&changed.trace, &need) == EBB_OK, "a malformed reordering");
    ebb_pile_free(&changed.pile);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes) {
    fuzz_input *input = &(fuzz_input){data, size_bytes};
    ebb_point points[MOST_ITEMS];
    ebb_traced_piece pieces[MOST_ITEMS];
    ebb_use uses[MOST_ITEMS];
    ebb_trace trace = {points, pieces, uses, 0, 0, 0};
    trace.point_count = fuzz_byte(input) % MOST_ITEMS;
    trace.piece_count = fuzz_byte(input) % (MOST_ITEMS / 2);
    trace.use_count = fuzz_byte(input) % MOST_ITEMS;
    uint64_t unit_bytes = scale(input);
    uint64_t unit_ns = scale(input);

    ebb_plan_options options = {.tier_count = 1 + number(input, EBB_MAX_TIERS)};
    options.margin_bytes = amount(input, unit_bytes);
    options.strategy = (ebb_strategy)number(input, 2);
    for (ebb_tier *tier = options.tiers; tier < options.tiers + EBB_MAX_TIERS; tier++) {
        tier->capacity_bytes = amount(input, 4 * unit_bytes);
        tier->read_bytes_per_s = rate(input);
        tier->write_bytes_per_s = rate(input);
        tier->handling_ns_per_byte = rate(input) / 1e9;
    }
    for (size_t i = 0; i < trace.piece_count; i++) {
        pieces[i].size_bytes = amount(input, unit_bytes);
        pieces[i].role = (ebb_role)number(input, EBB_ROLE_COUNT);
        pieces[i].placement = (ebb_placement)number(input, EBB_PLACE_OFFLOAD + 1);
    }
    uint32_t point = 0;
    for (size_t i = 0; i < trace.use_count; i++) {
        point += (uint32_t)number(input, point + 1 < trace.point_count ? 2 : 1);
        uses[i].piece = (uint32_t)number(input, trace.piece_count);
        uses[i].first_point = point;
        uses[i].last_point = point + (uint32_t)number(input, (trace.point_count - point + 1) / 2);
        uses[i].access = (ebb_access)number(input, EBB_ACCESS_DISCARD + 1);
        uses[i].fetch_point = (uint32_t)number(input, trace.point_count + 1);
    }
    for (size_t i = 0; i < trace.point_count; i++) {
        points[i].compute_ns = amount(input, unit_ns);
        points[i].unmovable_bytes = amount(input, unit_bytes);
        points[i].phase = (ebb_phase)number(input, EBB_PHASE_COUNT);
    }
    ebb_need need;
    plan_and_replay(&trace, &options);
    if (ebb_plan_need(&trace, &need) != EBB_OK) {
        return -1;
    }
    fuzz_require(need.point < trace.point_count, "a need outside the step");
    reorder(&trace, EBB_BEFORE_FIRST_USE);
    reorder(&trace, EBB_AFTER_GRADIENT);
    options.tiers[0].capacity_bytes = need.bytes;
    plan_and_replay(&trace, &options);
    return 0;
}
