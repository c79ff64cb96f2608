#include "plan/pile.h"

void *ebb_pile_add(ebb_pile *pile, void *array) {
    pile->lacks_memory |= !array;
    return pile->arrays[pile->count++] = array;
}

void ebb_pile_free(ebb_pile *pile) {
    while (pile->count > 0) {
        free(pile->arrays[--pile->count]);
    }
}
