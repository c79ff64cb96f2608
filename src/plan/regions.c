/* Ranks the regions by the memory that they free for their time, and searches for how many to take
 * from the top. Each trial is a whole plan, replayed by the simulator. */
#include "plan/regions.h"

#include "base/error.h"
#include "base/map.h"
#include "base/numbers.h"
#include "plan/check.h"
#include "plan/remedy.h"
#include "plan/resting.h"
#include "plan/rewrite.h"

/* The times in a trace are no more exact than this. */
#define EQUAL_TIMES 1.01

typedef struct ranked_region {
    double worth;
    uint64_t key;
} ranked_region;

typedef struct trial {
    bool is_made;
    bool works;
    ebb_forecast forecast;
} trial;

typedef struct search {
    ebb_rewriter rewriter;
    const ebb_plan_options *options;
    ebb_map place_by_key; /* in the ranking, from 1 */
    trial *trials;        /* by how many keys are taken */
    uint64_t most_need_bytes;
    bool *chosen;
} search;

static int worthier_first(const void *left, const void *right) {
    double a = ((const ranked_region *)left)->worth;
    double b = ((const ranked_region *)right)->worth;
    return (a < b) - (a > b);
}

/* Of like regions the early ones come first, since their memory is free for longer. */
static double worth_of(const ebb_rewriter *rewriter, const ebb_region *region) {
    ebb_region_facts facts = ebb_facts_of_region(rewriter, region);
    double gap = (double)ebb_excess(facts.reads.first, region->last_point) /
                 (double)rewriter->trace->point_count;
    return (double)ebb_excess(facts.dropped_bytes, region->kept_bytes) * (1 + gap) /
           (double)(facts.cost_ns + 1);
}

static ebb_status rank(search *self, ranked_region *ranking) {
    const ebb_regions *regions = self->rewriter.regions;
    for (size_t i = 0; i < regions->count; i++) {
        ranking[i] =
            (ranked_region){worth_of(&self->rewriter, &regions->items[i]), regions->items[i].key};
    }
    qsort(ranking, regions->count, sizeof *ranking, worthier_first);
    for (size_t i = 0; i < regions->count && ranking[i].worth > 0; i++) {
        if (!ebb_map_get(&self->place_by_key, ranking[i].key)) {
            EBB_TRY(ebb_map_put(&self->place_by_key, ranking[i].key, self->place_by_key.count + 1));
        }
    }
    return EBB_OK;
}

static void take(search *self, size_t count) {
    const ebb_regions *regions = self->rewriter.regions;
    for (size_t i = 0; i < regions->count; i++) {
        size_t place = ebb_map_get(&self->place_by_key, regions->items[i].key);
        self->chosen[i] = place > 0 && place <= count;
    }
}

/* A trial that fails is only passed over. */
static void try_taking(search *self, size_t count) {
    trial *made = &self->trials[count];
    if (made->is_made) {
        return;
    }
    take(self, count);
    ebb_trace trace = ebb_rewrite(&self->rewriter, self->chosen);
    ebb_need need;
    made->is_made = true;
    made->works = ebb_plan_need(&trace, &need) == EBB_OK && need.bytes <= self->most_need_bytes &&
                  ebb_predict(&trace, self->options, &made->forecast) == EBB_OK;
    const ebb_regions *regions = self->rewriter.regions;
    ebb_forecast resting;
    if (made->works && regions->may_rest &&
        ebb_predict_rest(&trace, self->options, regions->hook_ns, &resting) &&
        resting.step_ns < made->forecast.step_ns) {
        made->forecast = resting;
    }
}

static size_t best_count(const search *self) {
    const trial *trials = self->trials;
    size_t most = self->place_by_key.count;
    uint64_t least_ns = UINT64_MAX;
    for (size_t count = 0; count <= most; count++) {
        least_ns =
            trials[count].works ? ebb_min(least_ns, trials[count].forecast.step_ns) : least_ns;
    }
    size_t best = 0;
    uint64_t least_bytes = UINT64_MAX;
    for (size_t count = 0; count <= most; count++) {
        const ebb_forecast *forecast = &trials[count].forecast;
        if (trials[count].works && (double)forecast->step_ns <= EQUAL_TIMES * (double)least_ns &&
            forecast->written_bytes < least_bytes) {
            best = count;
            least_bytes = forecast->written_bytes;
        }
    }
    return best;
}

/* A coarse grid, and then ever finer steps around the best so far. */
static size_t search_counts(search *self) {
    size_t most = self->place_by_key.count;
    try_taking(self, 0);
    if (most == 0 || (self->trials[0].works && self->trials[0].forecast.written_bytes == 0)) {
        return 0;
    }
    size_t stride = ebb_divide_up(most, 4);
    for (size_t count = stride; count < most + stride; count += stride) {
        try_taking(self, ebb_min(count, most));
    }
    while (stride > 1) {
        stride = ebb_divide_up(stride, 2);
        size_t best = best_count(self);
        try_taking(self, ebb_excess(best, stride));
        try_taking(self, ebb_min(best + stride, most));
    }
    return best_count(self);
}

ebb_status ebb_choose_regions(const ebb_trace *trace, const ebb_plan_options *options,
                              const ebb_regions *regions, bool *chosen) {
    ebb_need need;
    EBB_TRY(ebb_check_plan_options(options));
    EBB_TRY(ebb_plan_need(trace, &need));
    /* Recomputing needs more at once, but never at the cost of the margin. */
    search self = {.options = options,
                   .most_need_bytes = ebb_max(need.bytes, (uint64_t)ebb_plan_limit_bytes(options))};
    self.chosen = chosen;
    ebb_pile *pile = &self.rewriter.pile;
    ebb_status status = ebb_rewriter_open(&self.rewriter, trace, regions);
    ranked_region *ranking = EBB_PILE_ZEROS(pile, regions->count + 1, ranked_region);
    self.trials = EBB_PILE_ZEROS(pile, regions->count + 1, trial);
    if (status == EBB_OK) {
        status =
            pile->lacks_memory ? (ebb_status)ebb_out_of_memory("the plan") : rank(&self, ranking);
    }
    if (status == EBB_OK) {
        take(&self, search_counts(&self));
    }
    ebb_map_free(&self.place_by_key);
    ebb_pile_free(pile);
    return status;
}
