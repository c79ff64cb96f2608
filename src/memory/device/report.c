/* What a device tells of itself: its tiers to the planner, and its report. */
#include <math.h>

#include "memory/device/internal.h"

/* Until it has been measured. */
#define GUESSED_LINK_BYTES_PER_S 12e9

static double link_rate(ebb_device *device, ebb_lane *lane) {
    double measured = ebb_device_lane_rate(device, lane);
    return measured > 0 ? measured : GUESSED_LINK_BYTES_PER_S;
}

/* The way to the disk leads over the link. */
ebb_plan_options ebb_device_describe(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    ebb_device_learn_share(device, 0);
    ebb_disk_facts disk = ebb_space_facts(&device->space, device->segment_bytes);
    double up = link_rate(device, &device->inward);
    double down = link_rate(device, &device->outward);
    return (ebb_plan_options){
        .tiers = {[EBB_ON_DEVICE] = {device->budget.total_bytes, 0, 0, 0},
                  [EBB_IN_RAM] = {ebb_device_ram_bytes(device), up, down, 0},
                  [EBB_ON_DISK] = {ebb_space_capacity_bytes(&device->space),
                                   fmin(up, ebb_disk_rate(disk.read_bytes_per_s)),
                                   fmin(down, ebb_disk_rate(disk.write_bytes_per_s)), 0}},
        .tier_count = EBB_LEVEL_COUNT,
        .has_duplex_link = true,
        .margin_bytes = ebb_device_margin_bytes(device)};
}

/* Of those that are known. */
static double slower(double a, double b) {
    return a > 0 && b > 0 ? fmin(a, b) : fmax(a, b);
}

static ebb_state_mode advise(ebb_device *device, const ebb_report *report) {
    const ebb_device_budget *budget = &device->budget;
    double link_bytes_per_s = slower(report->to_host_bytes_per_s, report->to_device_bytes_per_s);
    if (link_bytes_per_s == 0) {
        link_bytes_per_s = ebb_per_second(device->timer.mapped_bytes, 1, device->timer.mapped_ns);
    }
    ebb_update_means means = {
        .device_bytes = ebb_excess(budget->total_bytes,
                                   ebb_device_margin_bytes(device) + budget->unmovable_bytes),
        .ram_bytes = ebb_device_ram_bytes(device),
        .link_bytes_per_s = link_bytes_per_s,
        .disk_bytes_per_s = slower(report->disk_read_bytes_per_s, report->disk_write_bytes_per_s),
        .host_elements_per_s =
            ebb_per_second(device->host_updated_count, 1, device->host_update_ns)};
    return ebb_favoured_mode(device->sched.policy.state_mode, &device->last_load, &means);
}

void ebb_device_report(ebb_sched *sched, ebb_report *report) {
    ebb_device *device = ebb_device_of(sched);
    const ebb_device_budget *budget = &device->budget;
    ebb_disk_facts disk = ebb_space_facts(&device->space, device->segment_bytes);
    ebb_device_read_marks(device);
    *report = device->report;
    report->budget_bytes = budget->total_bytes;
    report->margin_bytes = ebb_device_margin_bytes(device);
    report->needed_bytes =
        budget->need_peak_bytes ? ebb_device_workable_bytes(device, budget->need_peak_bytes) : 0;
    report->pinned_bytes = device->pool.held_bytes;
    report->swap_bytes = device->space.reserved_bytes;
    report->swap_in_memory = disk.in_memory;
    report->disk_read_bytes_per_s = disk.read_bytes_per_s;
    report->disk_write_bytes_per_s = disk.write_bytes_per_s;
    report->to_host_bytes_per_s = ebb_device_lane_rate(device, &device->outward);
    report->to_device_bytes_per_s = ebb_device_lane_rate(device, &device->inward);
    report->favoured_mode = advise(device, report);
}
