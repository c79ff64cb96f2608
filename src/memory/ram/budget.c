#include "memory/ram/internal.h"
#include "os/memory.h"

#define TRIM_AFTER_BYTES (8 * EBB_MIB)

static size_t mib(size_t size_bytes) {
    return ebb_divide_up(size_bytes, EBB_MIB);
}

static bool measure(ebb_runtime *runtime, ebb_usage *usage) {
    ebb_status status = ebb_os_process_usage(&runtime->store.process, usage);
    ebb_defer(runtime, status);
    return status == EBB_OK;
}

/* Files are mapped freely while a model is built; the budget covers them once it runs. */
static size_t counted_bytes(const ebb_runtime *runtime, const ebb_usage *usage) {
    return usage->resident_bytes - (runtime->session.training ? 0 : usage->file_bytes);
}

static void sweep(ebb_runtime *runtime, ebb_usage *usage) {
    ebb_budget *budget = &runtime->session.budget;
    bool over = counted_bytes(runtime, usage) > budget->total_bytes;
    budget->stray_overshoots += ebb_sweep(runtime, usage) && over;
}

/* The C heap keeps what is freed in its middle, which must not pass for memory in use. */
static void trim_heap_if_grown(ebb_runtime *runtime, ebb_usage *usage) {
    ebb_budget *budget = &runtime->session.budget;
    size_t held_bytes = runtime->store.pages.held_bytes;
    size_t heap_bytes = ebb_excess(usage->resident_bytes - usage->file_bytes, held_bytes);
    budget->trimmed_heap_bytes = ebb_min(budget->trimmed_heap_bytes, heap_bytes);
    if (heap_bytes > budget->trimmed_heap_bytes + TRIM_AFTER_BYTES) {
        ebb_os_memory_trim_heap();
        (void)measure(runtime, usage);
        budget->trimmed_heap_bytes =
            ebb_excess(usage->resident_bytes - usage->file_bytes, held_bytes);
    }
}

/* What grew once between two hooks will do so again. */
static size_t pool_limit_bytes(const ebb_session *session) {
    const ebb_budget *budget = &session->budget;
    size_t other_bytes = ebb_max(budget->other_bytes,
                                 ebb_max(budget->other_peak_bytes, budget->other_prior_peak_bytes));
    size_t scratch_bytes = ebb_max(budget->scratch_bytes, budget->prior_scratch_bytes);
    size_t room_bytes =
        ebb_excess(budget->total_bytes, other_bytes + budget->margin_bytes + scratch_bytes);
    bool is_first_step = session->training && session->steps == 0;
    return room_bytes - (is_first_step ? ebb_min(budget->first_step_bytes, room_bytes / 3) : 0);
}

void ebb_observe(ebb_runtime *runtime, size_t coming_bytes) {
    ebb_budget *budget = &runtime->session.budget;
    ebb_pages *pages = &runtime->store.pages;
    ebb_usage usage;
    if (!measure(runtime, &usage)) {
        return;
    }
    budget->peak_bytes = ebb_max(budget->peak_bytes, counted_bytes(runtime, &usage));
    /* The user's code may be in the middle of its stray pages: leave them while they fit. */
    size_t occupied_bytes = ebb_excess(usage.resident_bytes, pages->idle_bytes);
    if (ebb_is_inside(runtime) || coming_bytes == 0 ||
        occupied_bytes + coming_bytes + budget->margin_bytes > budget->total_bytes) {
        sweep(runtime, &usage);
    }
    trim_heap_if_grown(runtime, &usage);
    budget->other_bytes = ebb_excess(usage.resident_bytes, pages->held_bytes);
    if (ebb_is_inside(runtime)) {
        budget->other_peak_bytes = ebb_max(budget->other_peak_bytes, budget->other_bytes);
    }
    pages->limit_bytes = pool_limit_bytes(&runtime->session);
    ebb_pages_trim(pages, pages->limit_bytes);
}

size_t ebb_unmovable_bytes(const ebb_runtime *runtime) {
    size_t size_bytes = ebb_pages_used_bytes(&runtime->store.pages);
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        size_bytes -= runtime->store.roles[role].resident_bytes;
    }
    return size_bytes;
}

size_t ebb_free_bytes(const ebb_runtime *runtime) {
    const ebb_pages *pages = &runtime->store.pages;
    return ebb_excess(pages->limit_bytes, ebb_pages_used_bytes(pages));
}

bool ebb_is_pressed(const ebb_runtime *runtime) {
    return runtime->session.steps < runtime->session.budget.pressed_until_step;
}

void ebb_note_usage(ebb_runtime *runtime) {
    ebb_session *session = &runtime->session;
    ebb_budget *budget = &session->budget;
    if (session->activity == EBB_IDLE) {
        return;
    }
    size_t unmovable_bytes = ebb_unmovable_bytes(runtime);
    size_t need_bytes =
        budget->other_bytes + unmovable_bytes + session->shelf_bytes[EBB_SHELF_FIXED];
    budget->need_bytes = ebb_max(budget->need_bytes, need_bytes);
    budget->need_peak_bytes = ebb_max(budget->need_peak_bytes, need_bytes);
    budget->peak_bytes =
        ebb_max(budget->peak_bytes, budget->other_bytes + runtime->store.pages.held_bytes);

    ebb_point *point = ebb_recorder_point(&session->recorder);
    if (point && session->activity != EBB_EVALUATING) {
        point->unmovable_bytes = ebb_max(point->unmovable_bytes, unmovable_bytes);
    }
}

/* Later steps and other runs differ a little from the one measured. */
size_t ebb_workable_budget(const ebb_budget *budget, size_t need_bytes) {
    return mib(need_bytes + need_bytes / 25 + budget->margin_bytes) * EBB_MIB;
}

ebb_status ebb_check_budget(ebb_runtime *runtime) {
    ebb_budget *budget = &runtime->session.budget;
    size_t need_bytes = budget->need_bytes;
    budget->need_bytes = 0;
    if (need_bytes <= budget->total_bytes) {
        return EBB_OK;
    }
    return ebb_fail(EBB_OVER_BUDGET,
                    "the budget of %zu MiB cannot be met: %zu MiB could not move at one moment "
                    "(%zu MiB of that is Python, libraries and small tensors). Use "
                    "memory=\"%zuMiB\", or a smaller micro-batch",
                    mib(budget->total_bytes), mib(need_bytes), mib(budget->other_bytes),
                    mib(ebb_workable_budget(budget, need_bytes)));
}

/* What swap space would hold if everything left memory. In the first step most of that does not
 * exist yet: AdamW is assumed, and the activations so far are scaled up to the whole model. */
static size_t most_swap_bytes(const ebb_runtime *runtime) {
    const ebb_session *session = &runtime->session;
    size_t sizes[EBB_ROLE_COUNT];
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        const ebb_role_counts *counts = &runtime->store.roles[role];
        sizes[role] = counts->resident_bytes + counts->absent_bytes;
    }
    size_t parameter_bytes = sizes[EBB_ROLE_PARAMETER];
    double activation_bytes = (double)runtime->store.roles[EBB_ROLE_ACTIVATION].peak_bytes;
    if (session->steps == 0 && session->forward_parameter_bytes > 0) {
        activation_bytes *= (double)ebb_max(parameter_bytes, session->forward_parameter_bytes) /
                            (double)session->forward_parameter_bytes;
    }
    return parameter_bytes + ebb_max(sizes[EBB_ROLE_GRADIENT], parameter_bytes) +
           ebb_max(sizes[EBB_ROLE_OPTIMIZER], 2 * parameter_bytes) + (size_t)activation_bytes;
}

void ebb_defer(ebb_runtime *runtime, ebb_status status) {
    ebb_error_keep(&runtime->session.error, status);
}

ebb_status ebb_raise_deferred(ebb_runtime *runtime) {
    ebb_status status = ebb_error_raise(&runtime->session.error);
    if (status != EBB_DISK_FULL) {
        return status;
    }
    return ebb_fail(status,
                    "%s. Training needs up to about %zu MiB of swap space%s, and has %zu MiB so "
                    "far. Nothing was lost",
                    ebb_last_error(), mib(most_swap_bytes(runtime)),
                    runtime->session.training ? "" : " besides its activations",
                    mib(runtime->store.space.reserved_bytes));
}
