/* Free bytes at each point of the cycle, to look up and take over spans in logarithmic time. */
#ifndef EBB_PLAN_ROOM_H
#define EBB_PLAN_ROOM_H

#include <stdint.h>

#include "plan/pile.h"

/* A binary tree whose leaves are the points. A node holds the least below it, less that of its
 * parent, so the least below a node is the sum from the root down to it. */
typedef struct ebb_room {
    int64_t *nodes;
    int32_t point_count;
    int32_t leaf_count;
} ebb_room;

ebb_room ebb_room_create(ebb_pile *pile, int32_t point_count);
void ebb_room_fill(ebb_room *room, const int64_t *free_bytes);

/* Spans may wrap around, and are from 1 to point_count long. */
int64_t ebb_room_least(const ebb_room *room, int32_t from, int32_t length);
void ebb_room_take(ebb_room *room, int32_t from, int32_t length, int64_t bytes);

#endif
