/* What a trace would have been, had the optimizer made its updates at other places in the step. */
#ifndef EBB_PLAN_REORDER_H
#define EBB_PLAN_REORDER_H

#include "ebbtide/status.h"
#include "plan/pile.h"
#include "plan/trace.h"

typedef enum ebb_update_place {
    EBB_BEFORE_FIRST_USE, /* of the parameter, in the next step */
    EBB_AFTER_GRADIENT    /* as soon as nothing else will use that */
} ebb_update_place;

typedef struct ebb_reordered {
    ebb_trace trace; /* it borrows the pieces of the original */
    ebb_pile pile;   /* the caller's to free */
} ebb_reordered;

/* Moves each point of the update that writes a parameter and reads a gradient, and has that
 * gradient die after it. A failure leaves nothing to free. */
ebb_status ebb_reorder_updates(const ebb_trace *trace, ebb_update_place place,
                               ebb_reordered *result);

#endif
