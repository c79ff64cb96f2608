/* The device's budget. Nothing can be sent away while an operator allocates, so each point leaves
 * headroom for all that will be allocated before the next. */
#include "memory/device/internal.h"
#include "memory/ram/sharing.h"

/* What steps differ by does not shrink with the budget, but a small one cannot spare much. */
#define LEAST_MARGIN_BYTES (32 * EBB_MIB)

static size_t default_margin_bytes(size_t total_bytes) {
    return ebb_max(total_bytes / 32, ebb_min(total_bytes / 5, LEAST_MARGIN_BYTES));
}

void ebb_tier_open_budget(ebb_tier_runtime *runtime, const ebb_tier_options *options) {
    ebb_device_budget *budget = &runtime->budget;
    size_t total_bytes = budget->total_bytes = ebb_min(options->device_bytes, EBB_UNLIMITED_BYTES);
    budget->default_margin = options->margin_bytes == SIZE_MAX;
    budget->margin_bytes = budget->default_margin ? default_margin_bytes(total_bytes)
                                                  : ebb_min(options->margin_bytes, total_bytes / 2);
    if (options->callbacks.reserve && total_bytes / EBB_TIER_FEWEST_PAGES >= options->page_bytes) {
        budget->page_bytes = options->page_bytes;
    }
}

bool ebb_tier_ask_usage(ebb_tier_runtime *runtime, ebb_tier_usage *usage) {
    ebb_device_budget *budget = &runtime->budget;
    *usage = (ebb_tier_usage){0};
    if (!ebb_tier_ok(runtime, runtime->callbacks.usage(runtime->callbacks.context, usage))) {
        return false;
    }
    usage->peak_bytes = ebb_max(usage->peak_bytes, usage->current_bytes);
    budget->unmovable_bytes = ebb_excess(usage->current_bytes, budget->resident_bytes);
    budget->reserved_bytes = usage->reserved_bytes;
    budget->stirred = false;
    if (runtime->training && !runtime->closed) {
        runtime->report.peak_reserved_bytes =
            ebb_max(runtime->report.peak_reserved_bytes, usage->peak_reserved_bytes);
    }
    return true;
}

/* A model may have been built before there was a budget. */
void ebb_tier_note_peak(ebb_tier_runtime *runtime, size_t peak_bytes) {
    if (runtime->training && !runtime->closed) {
        runtime->report.peak_bytes = ebb_max(runtime->report.peak_bytes, peak_bytes);
    }
}

void ebb_tier_end_stretch(ebb_tier_runtime *runtime) {
    ebb_device_budget *budget = &runtime->budget;
    ebb_tier_usage usage;
    if (!ebb_tier_has_budget(runtime) || !ebb_tier_ask_usage(runtime, &usage) || runtime->closed ||
        !runtime->training) {
        return;
    }
    size_t peak_bytes = usage.peak_bytes;
    size_t capped_bytes = budget->page_bytes ? usage.peak_reserved_bytes : peak_bytes;
    ebb_tier_note_peak(runtime, peak_bytes);
    runtime->report.overshoots += capped_bytes > budget->total_bytes;
    size_t unmovable_bytes = ebb_excess(peak_bytes, budget->stretch_resident_bytes);
    ebb_point *point = ebb_recorder_point(&runtime->recorder);
    if (point && runtime->activity != EBB_EVALUATING) {
        point->unmovable_bytes = ebb_max(point->unmovable_bytes, unmovable_bytes);
    }
    if (runtime->activity != EBB_IDLE) {
        budget->largest_growth_bytes =
            ebb_max(budget->largest_growth_bytes,
                    ebb_excess(unmovable_bytes, budget->point_unmovable_bytes));
        budget->need_bytes =
            ebb_max(budget->need_bytes, unmovable_bytes + budget->stretch_fixed_bytes);
        budget->need_peak_bytes = ebb_max(budget->need_peak_bytes, budget->need_bytes);
    }
}

/* Asking starts the allocator's peak afresh, without what we have just given back. */
void ebb_tier_begin_stretch(ebb_tier_runtime *runtime) {
    ebb_device_budget *budget = &runtime->budget;
    ebb_tier_usage usage;
    if (budget->stirred && ebb_tier_has_budget(runtime)) {
        (void)ebb_tier_ask_usage(runtime, &usage);
    }
    budget->stretch_resident_bytes = budget->resident_bytes;
    budget->stretch_fixed_bytes = runtime->stand_bytes[EBB_STAND_FIXED];
    ebb_tier_close_mark(runtime);
}

static size_t foreseen_growth_bytes(const ebb_tier_runtime *runtime) {
    if (runtime->course.on_course) {
        const ebb_step_trace *step = &runtime->last_step;
        size_t point = runtime->course.next_point - 1;
        return ebb_excess(step->trace.points[point].unmovable_bytes,
                          step->samples[point].unmovable_bytes);
    }
    bool computes = runtime->activity != EBB_IDLE && runtime->activity != EBB_UPDATING;
    return computes ? runtime->budget.largest_growth_bytes : 0;
}

/* A step that saves more than the last, as with longer sequences, allocates more as well. */
void ebb_tier_set_headroom(ebb_tier_runtime *runtime) {
    ebb_device_budget *budget = &runtime->budget;
    budget->point_unmovable_bytes = budget->unmovable_bytes;
    budget->headroom_bytes = foreseen_growth_bytes(runtime);
    if (budget->saved_bytes > budget->saved_before_bytes) {
        double scale = (double)budget->saved_bytes / (double)budget->saved_before_bytes;
        double scaled_bytes = scale * (double)budget->headroom_bytes;
        budget->headroom_bytes =
            scaled_bytes < (double)budget->total_bytes ? (size_t)scaled_bytes : budget->total_bytes;
    }
}

bool ebb_tier_is_pressed(const ebb_tier_runtime *runtime) {
    return runtime->report.steps < runtime->budget.pressed_until_step;
}

/* In the first pass the largest allocation, such as a language model's logits, is still to come. */
size_t ebb_tier_allowance_bytes(const ebb_tier_runtime *runtime) {
    const ebb_device_budget *budget = &runtime->budget;
    if (!ebb_tier_has_budget(runtime)) {
        return SIZE_MAX;
    }
    size_t room_bytes = ebb_excess(budget->total_bytes, budget->unmovable_bytes);
    if (runtime->closed) {
        return room_bytes / 2; /* no point says what the next operator needs */
    }
    size_t allowance_bytes =
        ebb_excess(room_bytes, ebb_tier_margin_bytes(runtime) + budget->headroom_bytes);
    bool explored =
        runtime->report.steps > 0 || (runtime->evaluated && runtime->activity == EBB_EVALUATING);
    if (explored || runtime->activity == EBB_IDLE || runtime->activity == EBB_UPDATING) {
        return allowance_bytes;
    }
    return ebb_min(allowance_bytes, room_bytes / (ebb_tier_is_pressed(runtime) ? 4 : 2));
}

/* The margin grows with the budget. Later steps differ a little from the one measured. */
size_t ebb_tier_workable_bytes(const ebb_tier_runtime *runtime, size_t need_bytes) {
    const ebb_device_budget *budget = &runtime->budget;
    size_t margin_bytes = budget->default_margin ? default_margin_bytes(need_bytes + need_bytes / 4)
                                                 : budget->margin_bytes;
    return ebb_round_up(need_bytes + need_bytes / 25 + margin_bytes + budget->page_bytes, EBB_MIB);
}

static size_t in_mib(size_t size_bytes) {
    return ebb_divide_up(size_bytes, EBB_MIB);
}

static ebb_status check_device(const ebb_tier_runtime *runtime) {
    const ebb_device_budget *budget = &runtime->budget;
    if (budget->need_bytes <= budget->total_bytes) {
        return EBB_OK;
    }
    return ebb_fail(EBB_OVER_BUDGET,
                    "the device's budget of %zu MiB cannot be met: %zu MiB could not move at one "
                    "moment. Use device_memory=\"%zuMiB\", or a smaller micro-batch",
                    in_mib(budget->total_bytes), in_mib(budget->need_bytes),
                    in_mib(ebb_tier_workable_bytes(runtime, budget->need_bytes)));
}

static ebb_status check_host(const ebb_tier_runtime *runtime) {
    if (!runtime->host) {
        return EBB_OK;
    }
    EBB_TRY(ebb_runtime_check_watched(runtime->host));
    if (!runtime->pool.fell_short) {
        return EBB_OK;
    }
    ebb_share host = ebb_runtime_share(runtime->host, runtime->pool.held_bytes, 0);
    size_t least_bytes = EBB_FEWEST_BUFFERS * runtime->segment_bytes;
    size_t workable_bytes = ebb_max(host.basis_bytes, host.budget_bytes) + 2 * least_bytes;
    return ebb_fail(EBB_OVER_BUDGET,
                    "the budget of %zu MiB cannot be met: it leaves less than the %zu MiB that "
                    "copies from the device need. Use memory=\"%zuMiB\"",
                    in_mib(host.budget_bytes), in_mib(least_bytes), in_mib(workable_bytes));
}

void ebb_tier_check_budgets(ebb_tier_runtime *runtime) {
    (void)ebb_tier_ok(runtime, check_device(runtime));
    (void)ebb_tier_ok(runtime, check_host(runtime));
    runtime->budget.need_bytes = 0;
    runtime->pool.fell_short = false;
}
