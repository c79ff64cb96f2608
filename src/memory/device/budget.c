/* The device's budget. Nothing can be sent away while an operator allocates, so each point leaves
 * headroom for all that will be allocated before the next. */
#include "memory/device/internal.h"

/* What steps differ by does not shrink with the budget, but a small one cannot spare much. */
#define LEAST_MARGIN_BYTES (32 * EBB_MIB)

static size_t default_margin_bytes(size_t total_bytes) {
    return ebb_max(total_bytes / 32, ebb_min(total_bytes / 5, LEAST_MARGIN_BYTES));
}

void ebb_device_open_budget(ebb_device *device, const ebb_device_options *options) {
    ebb_device_budget *budget = &device->budget;
    size_t total_bytes = budget->total_bytes = ebb_min(options->device_bytes, EBB_UNLIMITED_BYTES);
    budget->default_margin = options->margin_bytes == SIZE_MAX;
    budget->margin_bytes = budget->default_margin ? default_margin_bytes(total_bytes)
                                                  : ebb_min(options->margin_bytes, total_bytes / 2);
    if (options->callbacks.reserve &&
        total_bytes / EBB_DEVICE_FEWEST_PAGES >= options->page_bytes) {
        budget->page_bytes = options->page_bytes;
    }
}

bool ebb_device_ask_usage(ebb_device *device, ebb_device_usage *usage) {
    ebb_device_budget *budget = &device->budget;
    *usage = (ebb_device_usage){0};
    if (!ebb_device_ok(device, device->callbacks.usage(device->callbacks.context, usage))) {
        return false;
    }
    usage->peak_bytes = ebb_max(usage->peak_bytes, usage->current_bytes);
    budget->unmovable_bytes = ebb_excess(usage->current_bytes, budget->resident_bytes);
    budget->reserved_bytes = usage->reserved_bytes;
    budget->stirred = false;
    device->sched.rest.has_flushed |=
        budget->page_bytes && usage->returned_bytes != budget->returned_bytes;
    budget->returned_bytes = usage->returned_bytes;
    if (device->sched.training && device->sched.is_open) {
        device->report.peak_reserved_bytes =
            ebb_max(device->report.peak_reserved_bytes, usage->peak_reserved_bytes);
    }
    return true;
}

/* A model may have been built before there was a budget. */
void ebb_device_note_peak(ebb_device *device, size_t peak_bytes) {
    if (device->sched.training && device->sched.is_open) {
        device->report.peak_bytes = ebb_max(device->report.peak_bytes, peak_bytes);
    }
}

/* The rest ends if the allocator's cache nears the budget. A tight one lets it come nearer. */
static void watch_rest(ebb_device *device, const ebb_device_usage *usage) {
    ebb_device_budget *budget = &device->budget;
    ebb_rest *rest = &device->sched.rest;
    rest->seen_peak_bytes = ebb_max(rest->seen_peak_bytes, usage->peak_bytes);
    size_t capped_bytes = budget->page_bytes ? usage->peak_reserved_bytes : usage->peak_bytes;
    if (capped_bytes > budget->total_bytes - budget->margin_bytes / (rest->is_tight ? 4 : 2)) {
        rest->alarms += rest->is_allowed && rest->is_tight;
        rest->is_allowed = false;
    }
}

/* What the allocator holds outside blocks has no name. Its level between passes is the user's. */
static void note_blame(ebb_device *device, size_t unmovable_bytes) {
    const ebb_device_budget *budget = &device->budget;
    ebb_blame *blame = &device->sched.blame;
    size_t idle_bytes = ebb_min(budget->idle_unmovable_bytes, unmovable_bytes);
    size_t before_bytes = ebb_min(budget->point_unmovable_bytes, unmovable_bytes);
    int kind = device->sched.activity == EBB_UPDATING ? EBB_ROLE_OPTIMIZER : EBB_ROLE_ACTIVATION;
    *blame = budget->stretch_blame;
    blame->total_bytes = unmovable_bytes + budget->stretch_fixed_bytes;
    blame->kind_bytes[EBB_MADE_BETWEEN_PASSES] = idle_bytes;
    blame->kind_bytes[kind] += ebb_excess(before_bytes, idle_bytes);
    ebb_blame_add(blame,
                  (ebb_culprit){device->sched.activity == EBB_IDLE ? EBB_MADE_BETWEEN_PASSES : kind,
                                budget->stretch_place,
                                unmovable_bytes - ebb_max(before_bytes, idle_bytes)});
}

void ebb_device_end_stretch(ebb_device *device) {
    ebb_device_budget *budget = &device->budget;
    ebb_device_usage usage;
    if (!ebb_device_has_budget(device) || !ebb_device_ask_usage(device, &usage) ||
        !device->sched.is_open || !device->sched.training) {
        return;
    }
    size_t peak_bytes = usage.peak_bytes;
    size_t capped_bytes = budget->page_bytes ? usage.peak_reserved_bytes : peak_bytes;
    ebb_device_note_peak(device, peak_bytes);
    device->report.overshoots += capped_bytes > budget->total_bytes;
    if (device->sched.rest.is_on) {
        watch_rest(device, &usage);
        return;
    }
    size_t unmovable_bytes = ebb_excess(peak_bytes, budget->stretch_resident_bytes);
    ebb_point *point = ebb_tracer_point(&device->sched.tracer);
    if (point && device->sched.activity != EBB_EVALUATING) {
        point->unmovable_bytes = ebb_max(point->unmovable_bytes, unmovable_bytes);
    }
    size_t need_bytes = unmovable_bytes + budget->stretch_fixed_bytes;
    if (ebb_max(need_bytes, capped_bytes) > budget->total_bytes &&
        need_bytes >= budget->need_bytes) {
        note_blame(device, unmovable_bytes);
    }
    if (device->sched.activity == EBB_IDLE) {
        budget->idle_unmovable_bytes = budget->unmovable_bytes;
    } else {
        budget->largest_growth_bytes =
            ebb_max(budget->largest_growth_bytes,
                    ebb_excess(unmovable_bytes, budget->point_unmovable_bytes));
        budget->need_bytes = ebb_max(budget->need_bytes, need_bytes);
        budget->need_peak_bytes = ebb_max(budget->need_peak_bytes, budget->need_bytes);
    }
}

/* By the stretch's end, the holds that it began with may be gone. */
static void note_fixed(ebb_device *device) {
    ebb_device_budget *budget = &device->budget;
    budget->stretch_blame = (ebb_blame){0};
    budget->stretch_place = device->sched.place;
    EBB_EACH (ebb_piece, piece, device->sched.queues[EBB_QUEUE_FIXED], link) {
        ebb_blame_add(&budget->stretch_blame,
                      (ebb_culprit){(int)piece->block->role, piece->block->key, piece->size_bytes});
    }
}

/* Asking starts the allocator's peak afresh, without what we have just given back. */
void ebb_device_begin_stretch(ebb_device *device) {
    ebb_device_budget *budget = &device->budget;
    ebb_device_usage usage;
    if (budget->stirred && ebb_device_has_budget(device)) {
        (void)ebb_device_ask_usage(device, &usage);
    }
    budget->stretch_resident_bytes = budget->resident_bytes;
    budget->stretch_fixed_bytes = device->sched.queue_bytes[EBB_QUEUE_FIXED];
    if (!device->sched.rest.is_on) {
        note_fixed(device);
    }
    ebb_device_close_mark(device);
}

static size_t foreseen_growth_bytes(const ebb_device *device) {
    const ebb_sched *sched = &device->sched;
    if (sched->rest.is_on) {
        return ebb_sched_resting_headroom_bytes(sched);
    }
    /* Backward grows in other places once it recomputes more. */
    if (sched->progress.on_plan && !(sched->choice.is_new && sched->activity == EBB_BACKWARD)) {
        const ebb_point *points = sched->previous.points.items;
        const ebb_sample *samples = sched->previous.samples.items;
        size_t point = sched->progress.next_point - 1;
        return ebb_excess(points[point].unmovable_bytes, samples[point].unmovable_bytes);
    }
    if (sched->activity == EBB_UPDATING) {
        return 2 * ebb_device_batch_bytes(sched); /* a batch's scratch */
    }
    return sched->activity == EBB_IDLE ? 0 : device->budget.largest_growth_bytes;
}

/* A step that saves more than the last, as with longer sequences, allocates more as well. */
void ebb_device_set_headroom(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    ebb_device_budget *budget = &device->budget;
    budget->point_unmovable_bytes = budget->unmovable_bytes;
    budget->headroom_bytes = foreseen_growth_bytes(device);
    if (sched->saved_bytes > sched->saved_before_bytes) {
        double scale = (double)sched->saved_bytes / (double)sched->saved_before_bytes;
        double scaled_bytes = scale * (double)budget->headroom_bytes;
        budget->headroom_bytes =
            scaled_bytes < (double)budget->total_bytes ? (size_t)scaled_bytes : budget->total_bytes;
    }
}

/* In the first pass the largest allocation, such as a language model's logits, is still to come. */
static size_t allowance_bytes(const ebb_device *device) {
    const ebb_device_budget *budget = &device->budget;
    if (!ebb_device_has_budget(device)) {
        return EBB_UNLIMITED_BYTES;
    }
    size_t room_bytes = ebb_excess(budget->total_bytes, budget->unmovable_bytes);
    if (!device->sched.is_open) {
        return room_bytes / 2; /* no point says what the next operator needs */
    }
    size_t most_bytes =
        ebb_excess(room_bytes, ebb_device_margin_bytes(device) + budget->headroom_bytes);
    bool explored = device->sched.steps > 0 ||
                    (device->sched.evaluated && device->sched.activity == EBB_EVALUATING);
    if (explored || device->sched.activity == EBB_IDLE || device->sched.activity == EBB_UPDATING) {
        return most_bytes;
    }
    return ebb_min(most_bytes, room_bytes / (ebb_sched_is_pressed(&device->sched) ? 4 : 2));
}

ebb_occupancy ebb_device_occupancy(const ebb_sched *sched) {
    const ebb_device *device = ebb_device_of(sched);
    return (ebb_occupancy){device->budget.resident_bytes, allowance_bytes(device),
                           device->budget.unmovable_bytes};
}

/* The margin grows with the budget. Later steps differ a little from the one measured. */
size_t ebb_device_workable_bytes(const ebb_device *device, size_t need_bytes) {
    const ebb_device_budget *budget = &device->budget;
    size_t margin_bytes = budget->default_margin ? default_margin_bytes(need_bytes + need_bytes / 4)
                                                 : budget->margin_bytes;
    return ebb_round_up(need_bytes + need_bytes / 25 + margin_bytes + budget->page_bytes, EBB_MIB);
}

static ebb_status check_device(const ebb_device *device) {
    const ebb_device_budget *budget = &device->budget;
    if (budget->need_bytes <= budget->total_bytes) {
        return EBB_OK;
    }
    return ebb_fail(EBB_OVER_BUDGET,
                    "the device's budget of %zu MiB cannot be met: %zu MiB could not move at one "
                    "moment. Use device_memory=\"%zuMiB\"",
                    ebb_in_mib(budget->total_bytes), ebb_in_mib(budget->need_bytes),
                    ebb_in_mib(ebb_device_workable_bytes(device, budget->need_bytes)));
}

static ebb_status check_host(const ebb_device *device) {
    if (!device->host) {
        return EBB_OK;
    }
    EBB_TRY(ebb_ram_check_watched(device->host));
    if (!device->pool.fell_short) {
        return EBB_OK;
    }
    ebb_share host = ebb_ram_share(device->host, device->pool.held_bytes, 0, 0);
    size_t least_bytes = EBB_FEWEST_BUFFERS * device->segment_bytes;
    size_t workable_bytes = ebb_max(host.basis_bytes, host.budget_bytes) + 2 * least_bytes;
    return ebb_fail(EBB_OVER_BUDGET,
                    "the budget of %zu MiB cannot be met: it leaves less than the %zu MiB that "
                    "copies from the device need. Use memory=\"%zuMiB\"",
                    ebb_in_mib(host.budget_bytes), ebb_in_mib(least_bytes),
                    ebb_in_mib(workable_bytes));
}

ebb_status ebb_device_check_budgets(ebb_sched *sched) {
    ebb_device *device = ebb_device_of(sched);
    ebb_error first = {0};
    ebb_error_keep(&first, check_device(device));
    ebb_error_keep(&first, check_host(device));
    device->budget.need_bytes = 0;
    device->pool.fell_short = false;
    return ebb_error_raise(&first);
}
