/* Synthetic traces of a transformer's training step, cut into points and pieces as the scheduler
 * would cut them. */
#ifndef EBB_TESTS_TRANSFORMER_H
#define EBB_TESTS_TRANSFORMER_H

#include "sketch.h"

typedef struct transformer {
    uint32_t layer_count;
    double layer_bytes;      /* the parameters of all layers */
    double embedding_bytes;  /* and as much again for the head, unless they are tied */
    double activation_bytes; /* of all layers */
    double forward_s;        /* backward takes twice as long */
    double update_s;
    double unmovable_bytes; /* at least; it swings up to 2.5 times that */
    double loss_bytes;      /* unmovable between forward and backward */
    uint64_t chunk_bytes;
    bool is_tied;
    bool overlaps; /* each parameter is updated just before its first use */
} transformer;

extern const transformer LLAMA_325M;
extern const transformer GPT2_124M;

sketch sketch_transformer(const transformer *model);

#endif
