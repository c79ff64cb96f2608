/* Dropping the slots that an expert has no room for. */
#ifndef EBB_MOE_CAPACITY_H
#define EBB_MOE_CAPACITY_H

#include "ebbtide/moe.h"

size_t ebb_moe_drop_scratch_bytes(const ebb_moe_router *router, size_t num_tokens);

/* From `indices` and `counts`, fills `kept` and `rows_per_expert`, and clears dropped weights. */
void ebb_moe_drop_excess(const ebb_moe_router *router, size_t num_tokens,
                         const ebb_moe_routing *routing, void *scratch);

#endif
