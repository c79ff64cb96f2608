#ifndef EBB_TESTS_FORECAST_H
#define EBB_TESTS_FORECAST_H

#include "sketch.h"
#include "testing.h"

/* Plans and simulates, and fails the test unless both succeed. */
static inline ebb_forecast forecast_of(const ebb_trace *trace, const ebb_plan_options *options) {
    ebb_plan plan;
    ebb_forecast forecast;
    assert_ok(ebb_plan_make(trace, options, &plan));
    assert_ok(ebb_simulate(trace, options, &plan, &forecast));
    ebb_plan_free(&plan);
    return forecast;
}

#endif
