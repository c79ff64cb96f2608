/* What a traced step would take with no hooks. Nothing could then leave but the optimizer's state,
 * which is away at the peak of the passes, and all back for the update. */
#ifndef EBB_PLAN_RESTING_H
#define EBB_PLAN_RESTING_H

#include "plan/plan.h"

/* Gives each point its demand: all that exists there, but for the state that may leave. */
ebb_status ebb_find_demand(const ebb_trace *trace, uint64_t *demand_bytes, uint64_t *state_bytes);

/* Each point loses `hook_ns`. Fills in the times and the traffic. False if the step cannot rest. */
bool ebb_predict_rest(const ebb_trace *trace, const ebb_plan_options *options, uint64_t hook_ns,
                      ebb_forecast *forecast);

/* What a point takes that computes nothing, or 0 if that cannot be found. */
uint64_t ebb_hook_ns(const ebb_trace *trace);

#endif
