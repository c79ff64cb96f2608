#include "plan/room.h"

#include "plan/timeline.h"

#define AMPLE (INT64_MAX / 2)

ebb_room ebb_room_create(ebb_pile *pile, int32_t point_count) {
    /* A spare leaf on each side lets every walk start just outside its span. */
    int32_t leaf_count = 4;
    while (leaf_count < point_count + 2) {
        leaf_count *= 2;
    }
    return (ebb_room){EBB_PILE_ZEROS(pile, 2 * (size_t)leaf_count, int64_t), point_count,
                      leaf_count};
}

static void lift_least(int64_t *nodes, int32_t node) {
    int64_t least = ebb_lesser(nodes[node], nodes[node ^ 1]);
    nodes[node] -= least;
    nodes[node ^ 1] -= least;
    nodes[node / 2] += least;
}

void ebb_room_fill(ebb_room *room, const int64_t *free_bytes) {
    int64_t *nodes = room->nodes;
    int32_t leaves = room->leaf_count;
    for (int32_t i = 0; i < leaves; i++) {
        nodes[i] = 0;
        nodes[leaves + i] = i >= 1 && i <= room->point_count ? free_bytes[i - 1] : AMPLE;
    }
    for (int32_t node = 2 * leaves - 2; node >= 2; node -= 2) {
        lift_least(nodes, node);
    }
}

static int64_t least_between(const ebb_room *room, int32_t start, int32_t stop) {
    const int64_t *nodes = room->nodes;
    int32_t left = room->leaf_count + start;
    int32_t right = room->leaf_count + stop + 1;
    int64_t left_least = AMPLE;
    int64_t right_least = AMPLE;
    while ((left ^ right) != 1) {
        left_least = ebb_lesser(left_least, left & 1 ? AMPLE : nodes[left ^ 1]);
        right_least = ebb_lesser(right_least, right & 1 ? nodes[right ^ 1] : AMPLE);
        left /= 2;
        right /= 2;
        left_least += nodes[left];
        right_least += nodes[right];
    }
    int64_t least = ebb_lesser(left_least, right_least);
    for (left /= 2; left > 0; left /= 2) {
        least += nodes[left];
    }
    return least;
}

static void take_between(ebb_room *room, int32_t start, int32_t stop, int64_t bytes) {
    int64_t *nodes = room->nodes;
    int32_t left = room->leaf_count + start;
    int32_t right = room->leaf_count + stop + 1;
    for (; (left ^ right) != 1; left /= 2, right /= 2) {
        nodes[left ^ 1] -= left & 1 ? 0 : bytes;
        nodes[right ^ 1] -= right & 1 ? bytes : 0;
        lift_least(nodes, left);
        lift_least(nodes, right);
    }
    for (; left > 1; left /= 2) {
        lift_least(nodes, left);
    }
}

int64_t ebb_room_least(const ebb_room *room, int32_t from, int32_t length) {
    int32_t points = room->point_count;
    int32_t start = ebb_wrap(from, points);
    if (start + length <= points) {
        return least_between(room, start, start + length);
    }
    return ebb_lesser(least_between(room, start, points),
                      least_between(room, 0, start + length - points));
}

void ebb_room_take(ebb_room *room, int32_t from, int32_t length, int64_t bytes) {
    int32_t points = room->point_count;
    int32_t start = ebb_wrap(from, points);
    if (start + length <= points) {
        take_between(room, start, start + length, bytes);
    } else {
        take_between(room, start, points, bytes);
        take_between(room, 0, start + length - points, bytes);
    }
}
