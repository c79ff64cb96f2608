/* Spreading experts over ranks by their load. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "moe/checks.h"

typedef struct rank {
    double load;
    size_t experts;
} rank;

static int heaviest_first(const void *left, const void *right, void *context) {
    const double *loads = context;
    size_t a = *(const size_t *)left;
    size_t b = *(const size_t *)right;
    if (loads[a] != loads[b]) {
        return loads[a] > loads[b] ? -1 : 1;
    }
    return (a > b) - (a < b);
}

static size_t least_loaded_with_room(const rank *ranks, size_t count, size_t slots) {
    size_t best = 0;
    for (size_t r = 1; r < count; r++) {
        if (ranks[best].experts == slots ||
            (ranks[r].experts < slots && ranks[r].load < ranks[best].load)) {
            best = r;
        }
    }
    return best;
}

static ebb_status check_loads(const double *loads, size_t num_experts, size_t num_ranks) {
    if (num_ranks == 0 || num_experts < num_ranks || num_experts % num_ranks != 0) {
        return ebb_fail(EBB_INVALID, "%zu experts cannot be shared equally by %zu ranks",
                        num_experts, num_ranks);
    }
    EBB_TRY(ebb_check_array(loads, num_experts, 1, "loads"));
    for (size_t e = 0; e < num_experts; e++) {
        if (!isfinite(loads[e]) || loads[e] < 0) {
            return ebb_fail(EBB_INVALID, "the load of expert %zu is %g", e, loads[e]);
        }
    }
    return EBB_OK;
}

ebb_status ebb_moe_place_experts(const double *loads, size_t num_experts, size_t num_ranks,
                                 int64_t *ranks) {
    EBB_TRY(check_loads(loads, num_experts, num_ranks));
    EBB_TRY(ebb_check_array(ranks, num_experts, 1, "ranks"));
    size_t *order = calloc(num_experts, sizeof *order);
    rank *filled = calloc(num_ranks, sizeof *filled);
    ebb_status status = order && filled ? EBB_OK : ebb_out_of_memory("placing experts");
    if (status == EBB_OK) {
        for (size_t e = 0; e < num_experts; e++) {
            order[e] = e;
        }
        qsort_r(order, num_experts, sizeof *order, heaviest_first, (void *)loads);
        for (size_t i = 0; i < num_experts; i++) {
            size_t r = least_loaded_with_room(filled, num_ranks, num_experts / num_ranks);
            filled[r].load += loads[order[i]];
            filled[r].experts++;
            ranks[order[i]] = (int64_t)r;
        }
    }
    free(order);
    free(filled);
    return status;
}
