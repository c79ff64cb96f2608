#include "memory/device/internal.h"

/* These bound the walk where blocks are small, and the fetches where memory is ample. */
enum {
    MOST_BLOCKS_AHEAD = 64,
    MOST_SEGMENTS_AHEAD = 32
};

static size_t staging_bytes(const ebb_tier_runtime *runtime) {
    return ebb_min(runtime->pool.limit_bytes / 8, MOST_SEGMENTS_AHEAD * runtime->segment_bytes);
}

bool ebb_tier_stage_piece(ebb_tier_runtime *runtime, ebb_tier_piece *piece, size_t first_segment) {
    const size_t *rack_bytes = runtime->pool.rack_bytes;
    for (size_t i = first_segment; i < piece->segment_count; i++) {
        ebb_segment *segment = &piece->segments[i];
        if (segment->on_disk && !segment->wanted &&
            (rack_bytes[EBB_RACK_READING] + rack_bytes[EBB_RACK_AHEAD] >= staging_bytes(runtime) ||
             !ebb_tier_stage(runtime, segment))) {
            return false;
        }
    }
    return true;
}

/* What writing behind keeps at hand. With nothing off the device there is nothing to look for. */
static size_t window_bytes(const ebb_tier_runtime *runtime) {
    if (runtime->pool.held_bytes == 0) {
        return 0;
    }
    return ebb_min(ebb_tier_allowance_bytes(runtime) / 4,
                   MOST_SEGMENTS_AHEAD * runtime->segment_bytes);
}

/* Returns what is left of the window. */
static size_t call(ebb_tier_runtime *runtime, ebb_tier_piece *piece, size_t window) {
    ebb_tier_call_back(runtime, piece);
    return ebb_excess(window, piece->size_bytes);
}

/* Parameters are mostly used in the order in which they were adopted. */
void ebb_tier_look_past_parameter(ebb_tier_runtime *runtime, const ebb_tier_block *block) {
    size_t window = window_bytes(runtime);
    ebb_link *link = block->link.next;
    for (int n = 0; link && window > 0 && n < MOST_BLOCKS_AHEAD; n++, link = link->next) {
        window = call(runtime, EBB_ITEM(link, ebb_tier_block, link)->pieces, window);
    }
}

/* Backward mostly takes saved tensors newest first. */
void ebb_tier_look_past_saved(ebb_tier_runtime *runtime, const ebb_tier_saved *saved) {
    size_t window = window_bytes(runtime);
    bool activations_by_hand = runtime->policy.prefetch_layers != EBB_PLANNED;
    ebb_link *link = saved->link.previous;
    for (int n = 0; link && window > 0 && n < MOST_BLOCKS_AHEAD; n++, link = link->previous) {
        ebb_tier_block *block = EBB_ITEM(link, ebb_tier_saved, link)->block;
        if (!activations_by_hand || block->role != EBB_ROLE_ACTIVATION) {
            window = call(runtime, block->pieces, window);
        }
    }
}

void ebb_tier_look_layers_ahead(ebb_tier_runtime *runtime, const ebb_tier_saved *saved) {
    size_t distance = runtime->policy.prefetch_layers;
    if (saved->block->role == EBB_ROLE_ACTIVATION) {
        ebb_recorder_time_fetch(&runtime->recorder, saved->block->pieces->open_use, saved->layer,
                                distance);
    }
    for (ebb_link *link = saved->link.previous; link; link = link->previous) {
        const ebb_tier_saved *earlier = EBB_ITEM(link, ebb_tier_saved, link);
        if (earlier->layer < ebb_excess(saved->layer, distance) || earlier->layer > saved->layer) {
            return;
        }
        if (earlier->block->role == EBB_ROLE_ACTIVATION) {
            ebb_tier_call_back(runtime, earlier->block->pieces);
        }
    }
}

typedef struct windows {
    size_t device_bytes;
    size_t ram_bytes;
} windows;

static void look_at_slice(ebb_tier_runtime *runtime, const ebb_tier_task *task, size_t first,
                          windows *left) {
    for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
        if (!task->arrays[array]) {
            continue;
        }
        ebb_segment *segment = ebb_tier_element(runtime, task, array, first).segment;
        ebb_tier_piece *piece = segment->piece;
        bool on_host = piece->host_side || runtime->policy.state_mode == EBB_STATE_HOST;
        if (on_host && left->ram_bytes > 0) {
            bool staged = segment->blank || ebb_tier_stage(runtime, segment);
            left->ram_bytes = staged ? ebb_excess(left->ram_bytes, segment->size_bytes) : 0;
        } else if (!on_host && left->device_bytes > 0 && piece->pins == 0 &&
                   (first == 0 || array >= EBB_ARRAY_EXP_AVG)) {
            left->device_bytes = call(runtime, piece, left->device_bytes);
        }
    }
}

void ebb_tier_look_past_update(ebb_tier_runtime *runtime, const ebb_tier_update *update,
                               bool fetch) {
    size_t slice_count = runtime->segment_bytes / sizeof(float);
    windows left = {fetch ? window_bytes(runtime) : 0,
                    runtime->policy.state_mode == EBB_STATE_PLANNED ? 0 : staging_bytes(runtime)};
    size_t first = ebb_round_up(update->done_count + 1, slice_count);
    for (int n = 0; update && left.device_bytes + left.ram_bytes > 0 && n < MOST_BLOCKS_AHEAD;) {
        if (first < update->task.count) {
            look_at_slice(runtime, &update->task, first, &left);
            first += slice_count;
            n++;
        } else {
            update = EBB_ITEM(update->link.next, ebb_tier_update, link);
            first = update ? update->done_count : 0;
        }
    }
}
