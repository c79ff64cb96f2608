/* How good the planner's plans are, by the simulator, and how long it takes to make them.
 * Fails if 100,000 events take a second. */
#include <stdio.h>

#include "base/numbers.h"
#include "os/clock.h"
#include "transformer.h"

enum {
    RUNS = 5
};

/* The least time of a few runs, or a negative one if planning fails. */
static double time_plan_ms(const ebb_trace *trace, const ebb_plan_options *options,
                           ebb_forecast *forecast) {
    uint64_t least_ns = UINT64_MAX;
    for (int run = 0; run < RUNS; run++) {
        ebb_plan plan;
        uint64_t start_ns = ebb_os_now_ns();
        ebb_status status = ebb_plan_make(trace, options, &plan);
        least_ns = ebb_min(least_ns, ebb_os_now_ns() - start_ns);
        if (status == EBB_OK) {
            status = ebb_simulate(trace, options, &plan, forecast);
        }
        ebb_plan_free(&plan);
        if (status != EBB_OK) {
            fprintf(stderr, "%s\n", ebb_last_error());
            return -1;
        }
    }
    return (double)least_ns / 1e6;
}

static bool report(const char *name, transformer model, bool overlaps, uint64_t memory_mib,
                   double gb_per_s) {
    model.overlaps = overlaps;
    sketch step = sketch_transformer(&model);
    ebb_plan_options options = memory_and_disk(memory_mib * EBB_MIB, gb_per_s * 1e9);
    ebb_forecast planned = {0};
    ebb_forecast blocking = {0};
    double plan_ms = time_plan_ms(&step.trace, &options, &planned);
    options.strategy = EBB_STRATEGY_BLOCKING;
    bool succeeded = plan_ms >= 0 && time_plan_ms(&step.trace, &options, &blocking) >= 0;
    double compute_ns = (double)(planned.step_ns - planned.stall_ns);
    printf("%-11s %-7s %6llu %4.1f %7zu %7.3f %8.3f %7.2f %10.2f %7.1f\n", name,
           overlaps ? "yes" : "no", (unsigned long long)memory_mib, gb_per_s, step.trace.use_count,
           (double)planned.step_ns / compute_ns, (double)blocking.step_ns / compute_ns,
           (double)planned.read_bytes / 1e9, (double)planned.written_bytes / 1e9, plan_ms);
    sketch_free(&step);
    return succeeded && plan_ms < 1000;
}

int main(void) {
    bool succeeded = true;
    puts("Step times are relative to the computing alone.");
    puts("model       overlap    MiB GB/s  events planned blocking GB read GB written plan ms");
    for (int overlaps = 0; overlaps < 2; overlaps++) {
        succeeded &= report("llama-325m", LLAMA_325M, overlaps, 768, 1.3);
        succeeded &= report("llama-325m", LLAMA_325M, overlaps, 768, 2.5);
        succeeded &= report("llama-325m", LLAMA_325M, overlaps, 3000, 1.3);
        succeeded &= report("gpt2", GPT2_124M, overlaps, 1500, 1.3);
        succeeded &= report("gpt2", GPT2_124M, overlaps, 1500, 2.5);
    }
    transformer fine = LLAMA_325M;
    fine.chunk_bytes = 176 * EBB_KIB;
    succeeded &= report("fine chunks", fine, true, 768, 1.3);
    succeeded &= report("fine chunks", fine, true, 12000, 1.3);
    return !succeeded;
}
