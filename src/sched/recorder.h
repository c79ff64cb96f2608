/* Records a step as a trace for the planner. Recording never fails a step: if memory runs out, or
 * the step never ends, the recording is spoiled and no plan is made from it. */
#ifndef EBB_RUNTIME_RECORDER_H
#define EBB_RUNTIME_RECORDER_H

#include "base/map.h"
#include "memory/ram/store/block.h"
#include "plan/step.h"

/* Which chunk a piece stands for, in any step. */
typedef struct ebb_piece_name {
    uint64_t block;
    size_t chunk;
} ebb_piece_name;

typedef struct ebb_array {
    void *items;
    size_t count;
    size_t capacity;
} ebb_array;

/* All zeros is an empty recording. */
typedef struct ebb_recorder {
    ebb_array points;      /* ebb_point */
    ebb_array samples;     /* ebb_sample */
    ebb_array pieces;      /* ebb_traced_piece */
    ebb_array piece_names; /* ebb_piece_name */
    ebb_array uses;        /* ebb_use */
    ebb_map point_by_name; /* these three hold 1 + the index */
    ebb_map piece_by_name;
    ebb_map point_by_layer; /* where backward entered it */
    ebb_map occurrences;
    uint64_t shape; /* a hash of the order of points and the sizes of pieces */
    bool spoiled;
} ebb_recorder;

/* Starts the next point and returns its name: the same for the same occurrence of a key. */
uint64_t ebb_recorder_add_point(ebb_recorder *recorder, uint64_t key, ebb_phase phase,
                                ebb_sample sample);

/* The current point and its sample, or NULL if there is none. */
ebb_point *ebb_recorder_point(ebb_recorder *recorder);
ebb_sample *ebb_recorder_sample(ebb_recorder *recorder);

/* What the recorder needs to know of whatever moves as a whole. */
typedef struct ebb_subject {
    ebb_piece_name name;
    ebb_traced_piece piece;
    bool pinned;
    size_t *open_use; /* 1 + the index of the use being recorded, or 0 */
} ebb_subject;

/* The index of a subject's piece, which is added if it is new. */
uint32_t ebb_recorder_enrol(ebb_recorder *recorder, ebb_subject subject);

/* The piece of that name, or NULL. */
const ebb_traced_piece *ebb_recorder_find(const ebb_recorder *recorder, ebb_piece_name name);

/* Begins a use. CREATE and DISCARD count from the next point: the current one has already counted
 * the subject as it was. The use lasts until it is ended, if the subject is pinned. */
void ebb_recorder_begin_use(ebb_recorder *recorder, ebb_subject subject, ebb_access access);
void ebb_recorder_end_use(ebb_recorder *recorder, size_t *open_use);

/* Backward is in `layer`, with this use open. Its fetch began `distance` layers earlier. */
void ebb_recorder_time_fetch(ebb_recorder *recorder, size_t open_use, size_t layer,
                             size_t distance);

/* The same for a chunk of the block store. */
uint32_t ebb_recorder_piece(ebb_recorder *recorder, ebb_chunk *chunk);
void ebb_recorder_open_use(ebb_recorder *recorder, ebb_chunk *chunk, ebb_access access);
void ebb_recorder_close_use(ebb_recorder *recorder, ebb_chunk *chunk);
void ebb_recorder_fix_fetch(ebb_recorder *recorder, const ebb_chunk *chunk, size_t layer,
                            size_t distance);

/* Valid until the recorder next changes. */
ebb_trace ebb_recorder_trace(const ebb_recorder *recorder);

/* Leaves it empty. */
void ebb_recorder_free(ebb_recorder *recorder);

#endif
