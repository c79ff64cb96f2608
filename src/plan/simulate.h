#ifndef EBB_PLAN_SIMULATE_H
#define EBB_PLAN_SIMULATE_H

#include "plan/timeline.h"

/* ebb_simulate() for options that have been checked. */
ebb_status ebb_simulate_timeline(const ebb_timeline *timeline, const ebb_plan_options *options,
                                 const ebb_plan *plan, ebb_forecast *forecast);

#endif
