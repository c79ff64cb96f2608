#include "sched/blame.h"

void ebb_blame_add(ebb_blame *blame, ebb_culprit culprit) {
    blame->kind_bytes[culprit.kind] += culprit.size_bytes;
    for (size_t i = 0; i < EBB_MOST_CULPRITS; i++) {
        if (culprit.size_bytes > blame->largest[i].size_bytes) {
            ebb_culprit smaller = blame->largest[i];
            blame->largest[i] = culprit;
            culprit = smaller;
        }
    }
}
