#include "sched/recorder.h"

#include <stdlib.h>
#include <string.h>

/* Far more than any real step has. It bounds the memory of a loop that never updates. */
#define MOST_ITEMS ((size_t)1 << 22)
#define MOST_POINTS ((size_t)1 << 18)

static void append(ebb_recorder *recorder, ebb_array *array, const void *item, size_t item_bytes) {
    if (!recorder->spoiled && array->count == array->capacity) {
        size_t capacity = array->capacity ? 2 * array->capacity : 256;
        void *items = capacity <= MOST_ITEMS ? realloc(array->items, capacity * item_bytes) : NULL;
        recorder->spoiled = !items;
        if (items) {
            *array = (ebb_array){items, array->count, capacity};
        }
    }
    if (!recorder->spoiled) {
        memcpy((char *)array->items + array->count++ * item_bytes, item, item_bytes);
    }
}

static void put(ebb_recorder *recorder, ebb_map *map, uint64_t key, size_t value) {
    recorder->spoiled = recorder->spoiled || ebb_map_put(map, key, value) != EBB_OK;
}

uint64_t ebb_recorder_add_point(ebb_recorder *recorder, uint64_t key, ebb_phase phase,
                                ebb_sample sample) {
    recorder->spoiled |= recorder->points.count == MOST_POINTS;
    size_t occurrence = ebb_map_get(&recorder->occurrences, key) + 1;
    uint64_t name = ebb_hash(key, occurrence);
    ebb_point point = {.unmovable_bytes = sample.unmovable_bytes, .phase = phase};
    put(recorder, &recorder->occurrences, key, occurrence);
    append(recorder, &recorder->points, &point, sizeof point);
    append(recorder, &recorder->samples, &sample, sizeof sample);
    put(recorder, &recorder->point_by_name, name, recorder->points.count);
    recorder->shape = ebb_hash(recorder->shape, name);
    return name;
}

ebb_point *ebb_recorder_point(ebb_recorder *recorder) {
    size_t count = recorder->spoiled ? 0 : recorder->points.count;
    return count ? (ebb_point *)recorder->points.items + count - 1 : NULL;
}

ebb_sample *ebb_recorder_sample(ebb_recorder *recorder) {
    size_t count = recorder->spoiled ? 0 : recorder->samples.count;
    return count ? (ebb_sample *)recorder->samples.items + count - 1 : NULL;
}

uint32_t ebb_recorder_enrol(ebb_recorder *recorder, ebb_subject subject) {
    uint64_t key = ebb_hash(subject.name.block, subject.name.chunk);
    size_t known = ebb_map_get(&recorder->piece_by_name, key);
    if (known) {
        return (uint32_t)known - 1;
    }
    append(recorder, &recorder->pieces, &subject.piece, sizeof subject.piece);
    append(recorder, &recorder->piece_names, &subject.name, sizeof subject.name);
    put(recorder, &recorder->piece_by_name, key, recorder->pieces.count);
    recorder->shape += ebb_hash(key, subject.piece.size_bytes + subject.piece.placement);
    return (uint32_t)recorder->pieces.count - 1;
}

const ebb_traced_piece *ebb_recorder_find(const ebb_recorder *recorder, ebb_piece_name name) {
    size_t known = ebb_map_get(&recorder->piece_by_name, ebb_hash(name.block, name.chunk));
    return known ? (const ebb_traced_piece *)recorder->pieces.items + known - 1 : NULL;
}

void ebb_recorder_begin_use(ebb_recorder *recorder, ebb_subject subject, ebb_access access) {
    bool from_next = access == EBB_ACCESS_CREATE || access == EBB_ACCESS_DISCARD;
    uint32_t point = (uint32_t)ebb_excess(recorder->points.count, !from_next);
    if (recorder->uses.count > 0) {
        const ebb_use *latest = (const ebb_use *)recorder->uses.items + recorder->uses.count - 1;
        point = (uint32_t)ebb_max(point, latest->first_point);
    }
    ebb_use use = {.piece = ebb_recorder_enrol(recorder, subject),
                   .first_point = point,
                   .last_point = point,
                   .access = access};
    ebb_recorder_end_use(recorder, subject.open_use);
    append(recorder, &recorder->uses, &use, sizeof use);
    *subject.open_use = subject.pinned && !recorder->spoiled ? recorder->uses.count : 0;
}

void ebb_recorder_end_use(ebb_recorder *recorder, size_t *open_use) {
    if (*open_use) {
        ebb_use *use = (ebb_use *)recorder->uses.items + *open_use - 1;
        use->last_point =
            (uint32_t)ebb_max(use->first_point, ebb_excess(recorder->points.count, 1));
        *open_use = 0;
    }
}

void ebb_recorder_time_fetch(ebb_recorder *recorder, size_t open_use, size_t layer,
                             size_t distance) {
    ebb_map *entered = &recorder->point_by_layer;
    if (!ebb_map_get(entered, layer + 1)) {
        put(recorder, entered, layer + 1, recorder->points.count);
    }
    if (open_use) {
        ebb_use *use = (ebb_use *)recorder->uses.items + open_use - 1;
        use->fetch_point = (uint32_t)ebb_map_get(entered, layer + distance + 1);
    }
}

static ebb_subject subject_of(ebb_chunk *chunk) {
    return (ebb_subject){.name = {chunk->block->name, (size_t)(chunk - chunk->block->chunks)},
                         .piece = {chunk->size_bytes, chunk->block->role, chunk->placement},
                         .pinned = chunk->pins > 0,
                         .open_use = &chunk->open_use};
}

uint32_t ebb_recorder_piece(ebb_recorder *recorder, ebb_chunk *chunk) {
    return ebb_recorder_enrol(recorder, subject_of(chunk));
}

void ebb_recorder_open_use(ebb_recorder *recorder, ebb_chunk *chunk, ebb_access access) {
    ebb_recorder_begin_use(recorder, subject_of(chunk), access);
}

void ebb_recorder_close_use(ebb_recorder *recorder, ebb_chunk *chunk) {
    ebb_recorder_end_use(recorder, &chunk->open_use);
}

void ebb_recorder_fix_fetch(ebb_recorder *recorder, const ebb_chunk *chunk, size_t layer,
                            size_t distance) {
    ebb_recorder_time_fetch(recorder, chunk->open_use, layer, distance);
}

ebb_trace ebb_recorder_trace(const ebb_recorder *recorder) {
    return (ebb_trace){.points = recorder->points.items,
                       .pieces = recorder->pieces.items,
                       .uses = recorder->uses.items,
                       .point_count = recorder->points.count,
                       .piece_count = recorder->pieces.count,
                       .use_count = recorder->uses.count};
}

void ebb_recorder_free(ebb_recorder *recorder) {
    free(recorder->points.items);
    free(recorder->samples.items);
    free(recorder->pieces.items);
    free(recorder->piece_names.items);
    free(recorder->uses.items);
    ebb_map_free(&recorder->point_by_name);
    ebb_map_free(&recorder->piece_by_name);
    ebb_map_free(&recorder->point_by_layer);
    ebb_map_free(&recorder->occurrences);
    *recorder = (ebb_recorder){0};
}
