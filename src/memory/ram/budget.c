#include "io/queue_files.h"
#include "memory/ram/internal.h"
#include "os/clock.h"
#include "os/memory.h"

#define TRIM_AFTER_BYTES (8 * EBB_MIB)

enum {
    EAGER_LAG_CHECKS = 8,
    PAUSE_PER_LAG_CHECK = 200 /* after those, in multiples of the time that the last one took */
};

static bool measure(ebb_ram *ram, ebb_usage *usage) {
    ebb_status status = ebb_os_process_usage(&ram->store.process, usage);
    ebb_defer(ram, status);
    return status == EBB_OK;
}

/* Files are mapped freely while a model is built; the budget covers them once it runs. */
static size_t counted_bytes(const ebb_ram *ram, const ebb_usage *usage) {
    return usage->resident_bytes - (ram->sched.training ? 0 : usage->file_bytes);
}

/* Clearing up flushes the page cache, which is too slow to do for each small tensor. */
static bool has_many_strays(ebb_store *store, const ebb_usage *usage) {
    return ebb_presence_bytes(store->watchlist.known) >= EBB_MIB ||
           ebb_store_suspects_strays(store, usage);
}

static void sweep(ebb_ram *ram, ebb_usage *usage) {
    ebb_budget *budget = &ram->budget;
    bool over = counted_bytes(ram, usage) > budget->total_bytes;
    budget->stray_overshoots += ebb_sweep(ram, usage) && over;
}

/* The C heap keeps what is freed in its middle, which must not pass for memory in use. Passes
 * have their own level: what the user's code holds between them may be freed before the next. */
static void trim_heap_if_grown(ebb_ram *ram, ebb_usage *usage) {
    ebb_budget *budget = &ram->budget;
    size_t held_bytes = ram->store.pages.held_bytes;
    size_t heap_bytes = ebb_excess(usage->resident_bytes - usage->file_bytes, held_bytes);
    budget->trimmed_inside_bytes = ebb_min(budget->trimmed_inside_bytes, heap_bytes);
    budget->trimmed_outside_bytes = ebb_min(budget->trimmed_outside_bytes, heap_bytes);
    size_t *trimmed_bytes = ebb_sched_is_inside(&ram->sched) ? &budget->trimmed_inside_bytes
                                                             : &budget->trimmed_outside_bytes;
    if (heap_bytes > *trimmed_bytes + TRIM_AFTER_BYTES) {
        ebb_os_memory_trim_heap();
        (void)measure(ram, usage);
        *trimmed_bytes = ebb_excess(usage->resident_bytes - usage->file_bytes, held_bytes);
    }
}

/* What grew once between two hooks will do so again. */
static size_t pool_limit_bytes(const ebb_ram *ram) {
    const ebb_budget *budget = &ram->budget;
    size_t other_bytes = ebb_max(budget->other_bytes,
                                 ebb_max(budget->other_peak_bytes, budget->other_prior_peak_bytes));
    size_t scratch_bytes = ebb_max(budget->scratch_bytes, budget->prior_scratch_bytes);
    size_t room_bytes =
        ebb_excess(budget->total_bytes, other_bytes + budget->margin_bytes + scratch_bytes);
    bool is_first_step = ram->sched.training && ram->sched.steps == 0;
    return room_bytes - (is_first_step ? ebb_min(budget->first_step_bytes, room_bytes / 3) : 0);
}

void ebb_observe(ebb_ram *ram, size_t coming_bytes) {
    ebb_budget *budget = &ram->budget;
    ebb_pages *pages = &ram->store.pages;
    ebb_usage usage;
    if (!measure(ram, &usage)) {
        return;
    }
    if (counted_bytes(ram, &usage) > budget->peak_bytes) {
        budget->peak_bytes = counted_bytes(ram, &usage);
        if (budget->need_bytes <= budget->total_bytes) { /* else an error is due, with its own */
            ebb_note_blame(ram, budget->peak_bytes,
                           ebb_excess(budget->peak_bytes, pages->held_bytes));
            budget->blamed_bytes = 0;
        }
    }
    /* The user's code may be in the middle of its stray pages: leave them while they fit. */
    size_t occupied_bytes = ebb_excess(usage.resident_bytes, pages->idle_bytes);
    bool is_short = occupied_bytes + coming_bytes + budget->margin_bytes > budget->total_bytes;
    if (ebb_sched_is_inside(&ram->sched) || coming_bytes == 0 ||
        (is_short && has_many_strays(&ram->store, &usage))) {
        sweep(ram, &usage);
    }
    trim_heap_if_grown(ram, &usage);
    budget->other_bytes = ebb_excess(usage.resident_bytes, pages->held_bytes);
    if (ebb_sched_is_inside(&ram->sched)) {
        budget->other_peak_bytes = ebb_max(budget->other_peak_bytes, budget->other_bytes);
    }
    pages->limit_bytes = pool_limit_bytes(ram);
    ebb_pages_trim(pages, pages->limit_bytes);
}

void ebb_allow_for_lag(ebb_ram *ram) {
    ebb_budget *budget = &ram->budget;
    uint64_t start_ns = ebb_os_now_ns();
    if (budget->lag_check_count >= EAGER_LAG_CHECKS && start_ns < budget->lag_due_ns) {
        return;
    }
    size_t further_bytes =
        ebb_excess(ebb_os_process_lag_bytes(&ram->store.process), budget->lag_bytes);
    budget->lag_bytes += further_bytes;
    budget->margin_bytes += further_bytes;
    budget->lag_check_count++;
    budget->lag_due_ns = start_ns + PAUSE_PER_LAG_CHECK * (ebb_os_now_ns() - start_ns);
}

static size_t unmovable_bytes(const ebb_ram *ram) {
    return ebb_pages_used_bytes(&ram->store.pages) - ebb_bytes_in(ram->store.roles, EBB_IN_RAM);
}

size_t ebb_fixed_bytes(const ebb_ram *ram) {
    return unmovable_bytes(ram) + ram->sched.queue_bytes[EBB_QUEUE_FIXED];
}

ebb_occupancy ebb_ram_occupancy(const ebb_sched *sched) {
    const ebb_ram *ram = ebb_ram_of(sched);
    const ebb_pages *pages = &ram->store.pages;
    return (ebb_occupancy){ebb_pages_used_bytes(pages), pages->limit_bytes, unmovable_bytes(ram)};
}

void ebb_note_need(ebb_ram *ram, size_t spare_bytes) {
    ebb_budget *budget = &ram->budget;
    size_t need_bytes = ebb_excess(budget->other_bytes, spare_bytes) + ebb_fixed_bytes(ram);
    budget->need_bytes = ebb_max(budget->need_bytes, need_bytes);
    budget->need_peak_bytes = ebb_max(budget->need_peak_bytes, need_bytes);
    ebb_note_blame(ram, need_bytes, need_bytes - ebb_fixed_bytes(ram));
    budget->peak_bytes =
        ebb_max(budget->peak_bytes, budget->other_bytes + ram->store.pages.held_bytes);
}

void ebb_note_usage(ebb_ram *ram) {
    if (ram->sched.activity == EBB_IDLE) {
        return;
    }
    ebb_note_need(ram, 0);
    ebb_point *point = ebb_tracer_point(&ram->sched.tracer);
    if (point && ram->sched.activity != EBB_EVALUATING) {
        point->unmovable_bytes = ebb_max(point->unmovable_bytes, unmovable_bytes(ram));
    }
}

/* The process outside the pool counts at every point with its peak. */
void ebb_ram_end_step(ebb_sched *sched) {
    ebb_budget *budget = &ebb_ram_of(sched)->budget;
    ebb_point *points = sched->tracer.points.items;
    ebb_sample *samples = sched->tracer.samples.items;
    size_t outside_bytes = budget->other_peak_bytes + budget->scratch_bytes;
    for (size_t i = 0; !sched->tracer.spoiled && i < sched->tracer.points.count; i++) {
        points[i].unmovable_bytes += outside_bytes;
        samples[i].unmovable_bytes += outside_bytes;
    }
    budget->other_prior_peak_bytes = budget->other_peak_bytes;
    budget->prior_scratch_bytes = budget->scratch_bytes;
    budget->other_peak_bytes = budget->scratch_bytes = 0;
    ebb_space_tidy(&ebb_ram_of(sched)->store.space);
}

/* Later steps and other runs differ a little from the one measured. */
size_t ebb_workable_budget(const ebb_budget *budget, size_t need_bytes) {
    return ebb_in_mib(need_bytes + need_bytes / 25 + budget->margin_bytes) * EBB_MIB;
}

static ebb_status check_need(ebb_budget *budget) {
    size_t need_bytes = budget->need_bytes;
    budget->need_bytes = budget->blamed_bytes = 0;
    if (need_bytes <= budget->total_bytes) {
        return EBB_OK;
    }
    return ebb_fail(EBB_OVER_BUDGET,
                    "the budget of %zu MiB cannot be met: %zu MiB could not move at one moment "
                    "(%zu MiB of that is Python, libraries and small tensors). Use "
                    "memory=\"%zuMiB\"",
                    ebb_in_mib(budget->total_bytes), ebb_in_mib(need_bytes),
                    ebb_in_mib(budget->other_bytes),
                    ebb_in_mib(ebb_workable_budget(budget, need_bytes)));
}

/* Also for a step on a device, which RAM only watches. */
ebb_status ebb_ram_check_budget(ebb_sched *sched) {
    ebb_ram *ram = ebb_ram_of(sched);
    const ebb_store *store = &ram->store;
    ebb_allow_for_lag(ram);
    EBB_TRY(check_need(&ram->budget));
    bool uses_disk = store->space.reserved_bytes > 0;
    return uses_disk ? ebb_queue_check_room(store->queue, store->shared_bytes) : EBB_OK;
}

/* What swap space would hold if everything left memory. In the first step most of that does not
 * exist yet: state of twice the weights is assumed, and the activations so far are scaled up to the
 * whole model. */
static size_t most_swap_bytes(const ebb_ram *ram) {
    size_t sizes[EBB_ROLE_COUNT];
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        const ebb_role_counts *counts = &ram->store.roles[role];
        sizes[role] = counts->bytes[EBB_IN_RAM] + counts->bytes[EBB_ON_DISK];
    }
    size_t parameter_bytes = sizes[EBB_ROLE_PARAMETER];
    double activation_bytes = (double)ram->store.roles[EBB_ROLE_ACTIVATION].peak_total_bytes;
    if (ram->sched.steps == 0 && ram->sched.forward_parameter_bytes > 0) {
        activation_bytes *= (double)ebb_max(parameter_bytes, ram->sched.forward_parameter_bytes) /
                            (double)ram->sched.forward_parameter_bytes;
    }
    return parameter_bytes + ebb_max(sizes[EBB_ROLE_GRADIENT], parameter_bytes) +
           ebb_max(sizes[EBB_ROLE_OPTIMIZER], 2 * parameter_bytes) + (size_t)activation_bytes;
}

void ebb_ram_explain(ebb_sched *sched, ebb_status status) {
    const ebb_ram *ram = ebb_ram_of(sched);
    if (status == EBB_DISK_FULL) {
        ebb_set_message(
            0,
            "%s. Training needs up to about %zu MiB of swap space%s, and has %zu MiB so "
            "far. Nothing was lost",
            ebb_last_error(), ebb_in_mib(most_swap_bytes(ram)),
            sched->training ? "" : " besides its activations",
            ebb_in_mib(ram->store.space.reserved_bytes));
    }
}
