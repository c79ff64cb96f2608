/* Arrays that are allocated one by one, checked once, and freed together. */
#ifndef EBB_PLAN_PILE_H
#define EBB_PLAN_PILE_H

#include <stdbool.h>
#include <stdlib.h>

typedef struct ebb_pile {
    void *arrays[12];
    size_t count;
    bool lacks_memory;
} ebb_pile;

void *ebb_pile_add(ebb_pile *pile, void *array);

#define EBB_PILE_ZEROS(pile, count, type) ebb_pile_add((pile), calloc((count), sizeof(type)))

void ebb_pile_free(ebb_pile *pile);

#endif
