/* What RAM tells of itself: the time of each point, its tiers to the planner, and its report. */
#include "memory/ram/internal.h"
#include "os/clock.h"

/* Until the disk has been seen to move this much, its figures are guesses. */
#define MEASURED_AFTER_BYTES (8 * EBB_MIB)
#define GUESSED_HANDLING_NS_PER_BYTE 0.05

void ebb_ram_time_point(ebb_sched *sched, bool traced) {
    ebb_ram *ram = ebb_ram_of(sched);
    ebb_stretch before = ram->stretch;
    ram->stretch =
        (ebb_stretch){traced, ebb_os_now_ns(), ram->store.moving_ns, ram->store.stall_ns};
    if (before.traced) {
        uint64_t moving_ns = ram->stretch.moving_ns - before.moving_ns;
        ebb_times times = {ebb_excess(ram->stretch.start_ns - before.start_ns, moving_ns),
                           moving_ns, ram->stretch.stall_ns - before.stall_ns};
        ebb_tracer_time(&sched->tracer, sched->tracer.points.count - 1, times);
    }
}

ebb_plan_options ebb_ram_describe(ebb_sched *sched) {
    const ebb_ram *ram = ebb_ram_of(sched);
    const ebb_store *store = &ram->store;
    ebb_disk_facts disk = ebb_space_facts(&store->space, MEASURED_AFTER_BYTES);
    double handling = disk.moved_bytes < MEASURED_AFTER_BYTES
                          ? GUESSED_HANDLING_NS_PER_BYTE
                          : (double)(store->moving_ns - store->stall_ns) / (double)disk.moved_bytes;
    return (ebb_plan_options){
        .tiers = {{.capacity_bytes = ram->budget.total_bytes},
                  {ebb_space_capacity_bytes(&store->space), ebb_disk_rate(disk.read_bytes_per_s),
                   ebb_disk_rate(disk.write_bytes_per_s), handling}},
        .tier_count = 2,
        .margin_bytes = ram->budget.margin_bytes + store->pages.limit_bytes / 64};
}

void ebb_ram_report(ebb_sched *sched, ebb_report *report) {
    ebb_ram *ram = ebb_ram_of(sched);
    const ebb_budget *budget = &ram->budget;
    if (!sched->is_open) {
        return;
    }
    ebb_observe(ram, 0);
    ebb_disk_facts disk = ebb_space_facts(&ram->store.space, MEASURED_AFTER_BYTES);
    report->budget_bytes = budget->total_bytes;
    report->peak_bytes = budget->peak_bytes;
    report->needed_bytes =
        budget->need_peak_bytes ? ebb_workable_budget(budget, budget->need_peak_bytes) : 0;
    report->swap_bytes = ram->store.space.reserved_bytes;
    report->stall_ns = ram->store.stall_ns;
    report->overshoots = budget->stray_overshoots;
    report->swap_in_memory = disk.in_memory;
    report->disk_read_bytes_per_s = disk.read_bytes_per_s;
    report->disk_write_bytes_per_s = disk.write_bytes_per_s;
}
