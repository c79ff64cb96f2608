#include "memory/ram/internal.h"

/* Bounds the walk where blocks are small. */
enum {
    MOST_BLOCKS_AHEAD = 64
};

/* Half of what write-behind keeps at hand. With nothing on disk there is nothing to look for. */
static size_t window_bytes(const ebb_runtime *runtime) {
    bool any_absent = false;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        any_absent |= runtime->store.roles[role].absent_bytes > 0;
    }
    return any_absent ? runtime->store.pages.limit_bytes / 8 : 0;
}

/* Asks for as much of a span as the window holds, and returns what is left of the window. */
static size_t call_span(ebb_runtime *runtime, ebb_span span, size_t window) {
    for (ebb_chunk *chunk = span.first; chunk < span.end && window > 0; chunk++) {
        ebb_call_back(runtime, chunk);
        window = ebb_excess(window, chunk->size_bytes);
    }
    return window;
}

/* Parameters are mostly used in the order in which they were made. */
void ebb_look_past_parameter(ebb_runtime *runtime, const ebb_block *block) {
    size_t window = window_bytes(runtime);
    ebb_link *link = block->role_link.next;
    for (int n = 0; link && window > 0 && n < MOST_BLOCKS_AHEAD; n++, link = link->next) {
        window = call_span(runtime, ebb_whole_span(EBB_ITEM(link, ebb_block, role_link)), window);
    }
}

/* Backward mostly takes saved tensors newest first. */
void ebb_look_past_saved(ebb_runtime *runtime, const ebb_saved *saved) {
    size_t window = window_bytes(runtime);
    bool activations_by_hand = runtime->session.policy.prefetch_layers != EBB_PLANNED;
    ebb_link *link = saved->link.previous;
    for (int n = 0; link && window > 0 && n < MOST_BLOCKS_AHEAD; n++, link = link->previous) {
        ebb_span span = EBB_ITEM(link, ebb_saved, link)->span;
        if (!activations_by_hand || ebb_block_is_live(span.block)) {
            window = call_span(runtime, span, window);
        }
    }
}

void ebb_look_layers_ahead(ebb_runtime *runtime, const ebb_saved *saved) {
    size_t distance = runtime->session.policy.prefetch_layers;
    size_t first_layer = ebb_excess(saved->layer, distance);
    ebb_span own = saved->span;
    for (ebb_chunk *chunk = own.first; !ebb_block_is_live(own.block) && chunk < own.end; chunk++) {
        ebb_recorder_fix_fetch(&runtime->session.recorder, chunk, saved->layer, distance);
    }
    for (ebb_link *link = saved->link.previous; link; link = link->previous) {
        const ebb_saved *earlier = EBB_ITEM(link, ebb_saved, link);
        if (earlier->layer < first_layer || earlier->layer > saved->layer) {
            break;
        }
        if (!ebb_block_is_live(earlier->span.block)) {
            (void)call_span(runtime, earlier->span, SIZE_MAX);
        }
    }
}

void ebb_look_past_update(ebb_runtime *runtime, const ebb_update *update) {
    size_t window = window_bytes(runtime);
    size_t slice_count = ebb_slice_count(runtime);
    size_t first = update->done_count + slice_count;
    for (int n = 0; update && window > 0 && n < MOST_BLOCKS_AHEAD; n++) {
        for (; first < update->task.count && window > 0; first += slice_count) {
            for (ebb_update_array array = 0; array < EBB_ARRAY_COUNT; array++) {
                ebb_range slice = ebb_update_slice(runtime, &update->task, array, first);
                window = call_span(runtime, ebb_span_of(runtime, slice), window);
            }
        }
        update = EBB_ITEM(update->link.next, ebb_update, link);
        first = update ? update->done_count : 0;
    }
}
