#include <math.h>
#include <stdlib.h>

#include "memory/device/internal.h"
#include "os/clock.h"

/* Four arrays of this many elements: little enough to fit the host's margin. */
#define TRIAL_COUNT ((size_t)1 << 19)

static ebb_queue_info disk_facts(const ebb_tier_runtime *runtime) {
    ebb_queue_info info = {.struct_size = sizeof info};
    (void)ebb_queue_describe(runtime->space.queue, &info);
    return info;
}

static double per_second(uint64_t amount, uint64_t least_amount, uint64_t duration_ns) {
    return amount >= least_amount && duration_ns > 0 ? 1e9 * (double)amount / (double)duration_ns
                                                     : 0;
}

void ebb_tier_measure_rates(ebb_tier_runtime *runtime, ebb_tier_report *report) {
    ebb_queue_info disk = disk_facts(runtime);
    size_t least_bytes = runtime->segment_bytes;
    report->to_host_bytes_per_s = ebb_tier_lane_rate(runtime, &runtime->outward);
    report->to_device_bytes_per_s = ebb_tier_lane_rate(runtime, &runtime->inward);
    report->disk_read_bytes_per_s = per_second(disk.read_bytes, least_bytes, disk.read_ns);
    report->disk_write_bytes_per_s = per_second(disk.written_bytes, least_bytes, disk.write_ns);
}

/* Where the host does no updates, one short trial gives its pace. */
static void try_host_update(ebb_tier_runtime *runtime) {
    size_t count = ebb_min(TRIAL_COUNT, runtime->segment_bytes / sizeof(float));
    float *values = malloc(4 * count * sizeof *values);
    if (!values) {
        return;
    }
    for (size_t i = 0; i < 4 * count; i++) {
        values[i] = 1;
    }
    ebb_adamw_options options = {sizeof options, 1e-3, 0.9, 0.999, 1e-8, 0, 1, 1, 0, 0};
    ebb_adamw_arrays arrays = {.struct_size = sizeof arrays,
                               .count = count,
                               .parameter = values,
                               .gradient = values + count,
                               .exp_avg = values + 2 * count,
                               .exp_avg_sq = values + 3 * count};
    uint64_t start_ns = ebb_os_now_ns();
    if (ebb_adamw_update(&options, &arrays) == EBB_OK) {
        runtime->host_update_ns = ebb_os_now_ns() - start_ns;
        runtime->host_updated_count = count;
    }
    free(values);
}

/* Of those that are known. */
static double slower(double a, double b) {
    return a > 0 && b > 0 ? fmin(a, b) : fmax(a, b);
}

static ebb_state_mode advise(ebb_tier_runtime *runtime, const ebb_tier_report *report) {
    const ebb_device_budget *budget = &runtime->budget;
    double link_rate = slower(report->to_host_bytes_per_s, report->to_device_bytes_per_s);
    if (link_rate == 0) {
        link_rate = per_second(runtime->timer.mapped_bytes, 1, runtime->timer.mapped_ns);
    }
    if (link_rate > 0 && runtime->last_load.count > 0 && runtime->host_updated_count == 0) {
        try_host_update(runtime);
    }
    ebb_update_means means = {
        .device_bytes = ebb_excess(budget->total_bytes,
                                   ebb_tier_margin_bytes(runtime) + budget->unmovable_bytes),
        .ram_bytes = ebb_tier_ram_bytes(runtime),
        .link_bytes_per_s = link_rate,
        .disk_bytes_per_s = slower(report->disk_read_bytes_per_s, report->disk_write_bytes_per_s),
        .host_elements_per_s = per_second(runtime->host_updated_count, 1, runtime->host_update_ns)};
    return ebb_favoured_mode(runtime->policy.state_mode, &runtime->last_load, &means);
}

void ebb_tier_describe(ebb_tier_runtime *runtime, ebb_tier_report *report) {
    const ebb_device_budget *budget = &runtime->budget;
    (void)ebb_tier_lock(runtime);
    ebb_tier_read_marks(runtime);
    *report = runtime->report;
    report->budget_bytes = budget->total_bytes;
    report->margin_bytes = ebb_tier_margin_bytes(runtime);
    report->needed_bytes =
        budget->need_peak_bytes ? ebb_tier_workable_bytes(runtime, budget->need_peak_bytes) : 0;
    report->pinned_limit_bytes = runtime->pool.limit_bytes;
    report->pinned_bytes = runtime->pool.held_bytes;
    report->swap_bytes = runtime->space.reserved_bytes;
    report->segment_bytes = runtime->segment_bytes;
    report->swap_in_memory = disk_facts(runtime).in_memory;
    report->planned = runtime->course.exists;
    report->state_mode = runtime->policy.state_mode;
    ebb_tier_measure_rates(runtime, report);
    report->favoured_mode = advise(runtime, report);
    ebb_tier_unlock_quietly(runtime);
}
