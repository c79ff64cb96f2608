/* Finds the one change that would shorten a stalling step most, by planning and simulating each. */
#ifndef EBB_PLAN_REMEDY_H
#define EBB_PLAN_REMEDY_H

#include "plan/plan.h"

/* Those that cost the user least come first. */
typedef enum ebb_remedy {
    EBB_OVERLAP,
    EBB_UPDATE_IN_BACKWARD,
    EBB_MORE_MEMORY,   /* twice the first tier's room for pieces */
    EBB_MORE_RAM,      /* twice the second tier, of three */
    EBB_SMALLER_STATE, /* the only one that changes results */
    EBB_FASTER_DISK,   /* twice the rates of the last tier */
    EBB_NO_REMEDY
} ebb_remedy;

/* What the program and the machine allow. */
typedef struct ebb_remedy_limits {
    bool may_overlap;
    bool may_update_in_backward; /* it is left out anyway if the step accumulates gradients */
    uint64_t spare_bytes[2];     /* by which each of the first two tiers could grow */
    double state_saving;         /* the share by which the optimizer's state could shrink */
} ebb_remedy_limits;

typedef struct ebb_prescription {
    ebb_remedy remedy;
    uint64_t added_bytes; /* to a tier */
    uint64_t step_ns;     /* as simulated with no change */
    uint64_t changed_step_ns;
} ebb_prescription;

/* There is no remedy if none saves a noticeable time, or if the step has no plan as it is. */
ebb_status ebb_find_remedy(const ebb_trace *trace, const ebb_plan_options *options,
                           const ebb_remedy_limits *limits, ebb_prescription *best);

/* Plans, and simulates that plan. */
ebb_status ebb_predict(const ebb_trace *trace, const ebb_plan_options *options,
                       ebb_forecast *forecast);

#endif
