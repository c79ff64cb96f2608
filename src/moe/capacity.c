#include "moe/capacity.h"

#include <stdbool.h>

#include "base/numbers.h"
#include "moe/arithmetic.h"

/* An expert keeps every slot above `priority`, and the earliest `ties` of those that equal it. */
typedef struct cutoff {
    size_t end; /* of the expert's part of the list of priorities */
    size_t ties;
    uint32_t priority;
} cutoff;

/* The most tokens that one expert keeps. */
static size_t expert_capacity(const ebb_moe_router *router, size_t num_tokens) {
    double tokens = (double)num_tokens;
    double share = tokens * (double)router->topk / (double)router->num_experts;
    double capacity = ceil(share * router->capacity_factor);
    return router->capacity_factor > 0 && capacity < tokens ? (size_t)capacity : num_tokens;
}

size_t ebb_moe_drop_scratch_bytes(const ebb_moe_router *router, size_t num_tokens) {
    if (expert_capacity(router, num_tokens) == num_tokens) {
        return 0;
    }
    return (size_t)router->num_experts * sizeof(cutoff) +
           num_tokens * (size_t)router->topk * sizeof(uint32_t);
}

/* Never 0, so that a cutoff of 0 keeps everything. */
static uint32_t slot_priority(ebb_moe_drop_policy policy, float weight) {
    return policy == EBB_MOE_KEEP_EARLIEST ? 1 : (uint32_t)ebb_rank_key(weight) ^ 0x80000000U;
}

static uint32_t differing_bits(const uint32_t *priorities, size_t count) {
    uint32_t bits = 0;
    for (size_t i = 1; i < count; i++) {
        bits |= priorities[i] ^ priorities[0];
    }
    return bits;
}

/* Finds the priority of the last slot that fits, by the highest eight bits in which the remaining
 * candidates differ, until they are all equal. Overwrites the list. */
static void find_cutoff(uint32_t *priorities, size_t count, size_t room, cutoff *found) {
    for (uint32_t bits; (bits = differing_bits(priorities, count)) != 0;) {
        int shift = 24 - __builtin_clz(bits | 255);
        size_t histogram[256] = {0};
        for (size_t i = 0; i < count; i++) {
            histogram[priorities[i] >> shift & 255]++;
        }
        uint32_t byte = 255;
        for (; histogram[byte] < room; byte--) {
            room -= histogram[byte];
        }
        size_t matching = 0;
        for (size_t i = 0; i < count; i++) {
            uint32_t priority = priorities[i];
            priorities[matching] = priority;
            matching += (priority >> shift & 255) == byte;
        }
        count = matching;
    }
    found->priority = priorities[0];
    found->ties = room;
}

static void find_cutoffs(const ebb_moe_router *router, const ebb_moe_routing *routing, size_t slots,
                         size_t capacity, cutoff *cutoffs) {
    size_t experts = (size_t)router->num_experts;
    uint32_t *priorities = (uint32_t *)(cutoffs + experts);
    size_t start = 0;
    for (size_t e = 0; e < experts; e++) {
        cutoffs[e] = (cutoff){.end = start};
        start += (size_t)routing->counts[e];
    }
    for (size_t slot = 0; slot < slots; slot++) {
        priorities[cutoffs[routing->indices[slot]].end++] =
            slot_priority(router->drop_policy, routing->weights[slot]);
    }
    for (size_t e = 0; e < experts; e++) {
        size_t count = (size_t)routing->counts[e];
        if (count > capacity) {
            find_cutoff(priorities + cutoffs[e].end - count, count, capacity, &cutoffs[e]);
        }
    }
}

static void apply_cutoffs(ebb_moe_drop_policy policy, ebb_moe_routing routing, size_t slots,
                          cutoff *cutoffs) {
    for (size_t slot = 0; slot < slots; slot++) {
        cutoff *limit = &cutoffs[routing.indices[slot]];
        uint32_t priority = slot_priority(policy, routing.weights[slot]);
        uint32_t kept = priority > limit->priority;
        if (priority == limit->priority && limit->ties > 0) {
            limit->ties--;
            kept = 1;
        }
        routing.kept[slot] = (uint8_t)kept;
        /* A mask, because a branch on the weight would be mispredicted. */
        routing.weights[slot] = ebb_f32_from_bits(ebb_f32_bits(routing.weights[slot]) & -kept);
    }
}

void ebb_moe_drop_excess(const ebb_moe_router *router, size_t num_tokens,
                         const ebb_moe_routing *routing, void *scratch) {
    size_t capacity = expert_capacity(router, num_tokens);
    size_t slots = num_tokens * (size_t)router->topk;
    bool overflows = false;
    for (size_t e = 0; e < (size_t)router->num_experts; e++) {
        size_t count = (size_t)routing->counts[e];
        overflows |= count > capacity;
        routing->rows_per_expert[e] =
            (int64_t)(router->pad_to_capacity ? capacity : ebb_min(count, capacity));
    }
    if (overflows) {
        find_cutoffs(router, routing, slots, capacity, scratch);
        apply_cutoffs(router->drop_policy, *routing, slots, scratch);
    } else if (slots) {
        memset(routing->kept, 1, slots);
    }
}
