#include "sched/tracer.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"

/* Far more than any real step has. It bounds the memory of a loop that never updates. */
#define MOST_ITEMS ((size_t)1 << 22)
#define MOST_POINTS ((size_t)1 << 18)

static void append(ebb_tracer *tracer, ebb_array *array, const void *item, size_t item_bytes) {
    if (!tracer->spoiled && array->count == array->capacity) {
        size_t capacity = array->capacity ? 2 * array->capacity : 256;
        void *items = capacity <= MOST_ITEMS ? realloc(array->items, capacity * item_bytes) : NULL;
        tracer->spoiled = !items;
        if (items) {
            *array = (ebb_array){items, array->count, capacity};
        }
    }
    if (!tracer->spoiled) {
        memcpy((char *)array->items + array->count++ * item_bytes, item, item_bytes);
    }
}

static void put(ebb_tracer *tracer, ebb_map *map, uint64_t key, size_t value) {
    tracer->spoiled = tracer->spoiled || ebb_map_put(map, key, value) != EBB_OK;
}

uint64_t ebb_tracer_take_name(ebb_tracer *tracer, uint64_t key) {
    size_t occurrence = ebb_map_get(&tracer->occurrences, key) + 1;
    put(tracer, &tracer->occurrences, key, occurrence);
    return ebb_hash(key, occurrence);
}

uint64_t ebb_tracer_add_point(ebb_tracer *tracer, uint64_t key, ebb_phase phase,
                              ebb_sample sample) {
    tracer->spoiled |= tracer->points.count == MOST_POINTS;
    uint64_t name = ebb_tracer_take_name(tracer, key);
    ebb_point point = {.unmovable_bytes = sample.unmovable_bytes, .phase = phase};
    append(tracer, &tracer->points, &point, sizeof point);
    append(tracer, &tracer->samples, &sample, sizeof sample);
    put(tracer, &tracer->point_by_name, name, tracer->points.count);
    tracer->shape = ebb_hash(tracer->shape, name);
    return name;
}

ebb_point *ebb_tracer_point(ebb_tracer *tracer) {
    size_t count = tracer->spoiled ? 0 : tracer->points.count;
    return count ? (ebb_point *)tracer->points.items + count - 1 : NULL;
}

void ebb_tracer_time(ebb_tracer *tracer, size_t point, ebb_times times) {
    if (!tracer->spoiled && point < tracer->points.count) {
        ebb_sample *sample = (ebb_sample *)tracer->samples.items + point;
        ((ebb_point *)tracer->points.items)[point].compute_ns += times.compute_ns;
        sample->duration_ns += times.compute_ns + times.moving_ns;
        sample->stall_ns += times.stall_ns;
    }
}

static uint64_t key_of(const ebb_piece *piece) {
    return ebb_hash(piece->block->name, ebb_piece_index(piece));
}

uint32_t ebb_tracer_enrol(ebb_tracer *tracer, const ebb_piece *piece) {
    uint64_t key = key_of(piece);
    size_t known = ebb_map_get(&tracer->piece_by_name, key);
    if (known) {
        return (uint32_t)known - 1;
    }
    ebb_traced_piece traced = {piece->size_bytes, piece->block->role, piece->placement};
    ebb_piece_name name = {piece->block->name, ebb_piece_index(piece)};
    append(tracer, &tracer->pieces, &traced, sizeof traced);
    append(tracer, &tracer->piece_names, &name, sizeof name);
    put(tracer, &tracer->piece_by_name, key, tracer->pieces.count);
    tracer->shape += ebb_hash(key, piece->size_bytes + piece->placement);
    return (uint32_t)tracer->pieces.count - 1;
}

const ebb_traced_piece *ebb_tracer_find(const ebb_tracer *tracer, const ebb_piece *piece) {
    size_t known = ebb_map_get(&tracer->piece_by_name, key_of(piece));
    return known ? (const ebb_traced_piece *)tracer->pieces.items + known - 1 : NULL;
}

void ebb_tracer_begin_use(ebb_tracer *tracer, ebb_piece *piece, ebb_access access) {
    bool from_next = access == EBB_ACCESS_CREATE || access == EBB_ACCESS_DISCARD;
    uint32_t point = (uint32_t)ebb_excess(tracer->points.count, !from_next);
    if (tracer->uses.count > 0) {
        const ebb_use *latest = (const ebb_use *)tracer->uses.items + tracer->uses.count - 1;
        point = (uint32_t)ebb_max(point, latest->first_point);
    }
    ebb_use use = {.piece = ebb_tracer_enrol(tracer, piece),
                   .first_point = point,
                   .last_point = point,
                   .access = access};
    ebb_tracer_end_use(tracer, piece);
    append(tracer, &tracer->uses, &use, sizeof use);
    piece->open_use = piece->pins > 0 && !tracer->spoiled ? tracer->uses.count : 0;
}

void ebb_tracer_end_use(ebb_tracer *tracer, ebb_piece *piece) {
    if (piece->open_use) {
        ebb_use *use = (ebb_use *)tracer->uses.items + piece->open_use - 1;
        use->last_point = (uint32_t)ebb_max(use->first_point, ebb_excess(tracer->points.count, 1));
        piece->open_use = 0;
    }
}

void ebb_tracer_fix_fetch(ebb_tracer *tracer, const ebb_piece *piece, size_t layer,
                          size_t distance) {
    ebb_map *entered = &tracer->point_by_layer;
    if (!ebb_map_get(entered, layer + 1)) {
        put(tracer, entered, layer + 1, tracer->points.count);
    }
    if (piece->open_use) {
        ebb_use *use = (ebb_use *)tracer->uses.items + piece->open_use - 1;
        use->fetch_point = (uint32_t)ebb_map_get(entered, layer + distance + 1);
    }
}

void ebb_tracer_add_region(ebb_tracer *tracer, const ebb_region *region) {
    append(tracer, &tracer->regions, region, sizeof *region);
}

size_t ebb_tracer_peak_bytes(const ebb_tracer *tracer) {
    const ebb_point *points = tracer->points.items;
    const ebb_sample *samples = tracer->samples.items;
    size_t peak_bytes = 0;
    for (size_t i = 0; i < tracer->points.count; i++) {
        size_t size_bytes = points[i].unmovable_bytes;
        for (int role = 0; role < EBB_ROLE_COUNT; role++) {
            size_bytes += samples[i].resident_bytes[role];
        }
        peak_bytes = ebb_max(peak_bytes, size_bytes);
    }
    return peak_bytes;
}

ebb_trace ebb_tracer_trace(const ebb_tracer *tracer) {
    return (ebb_trace){.points = tracer->points.items,
                       .pieces = tracer->pieces.items,
                       .uses = tracer->uses.items,
                       .point_count = tracer->points.count,
                       .piece_count = tracer->pieces.count,
                       .use_count = tracer->uses.count};
}

void ebb_tracer_free(ebb_tracer *tracer) {
    free(tracer->points.items);
    free(tracer->samples.items);
    free(tracer->pieces.items);
    free(tracer->piece_names.items);
    free(tracer->uses.items);
    free(tracer->regions.items);
    ebb_map_free(&tracer->point_by_name);
    ebb_map_free(&tracer->piece_by_name);
    ebb_map_free(&tracer->point_by_layer);
    ebb_map_free(&tracer->occurrences);
    *tracer = (ebb_tracer){0};
}
