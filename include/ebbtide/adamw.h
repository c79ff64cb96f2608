/* AdamW in one fused, threaded pass, and the gradient norm for clipping.
 *
 * Results are the same bits on every instruction set, with any number of threads, and however a
 * tensor is cut into calls. The functions keep no state and may be called from any thread. */
#ifndef EBBTIDE_ADAMW_H
#define EBBTIDE_ADAMW_H

#include <stddef.h>
#include <stdint.h>

#include "ebbtide/dtype.h"
#include "ebbtide/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ebb_adamw_options {
    size_t struct_size; /* sizeof(ebb_adamw_options) */
    double lr;
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    double gradient_scale; /* multiplies each gradient: 1, or the clipping and loss scale */
    uint64_t step;         /* counts this update, so the first is 1 */
    uint64_t maximize;     /* nonzero: ascend */
    /* Nonzero: the scaled gradient is rounded to its type, as if it had been scaled in place. */
    uint64_t round_gradient;
} ebb_adamw_options;

/* Packed state comes in groups of this many elements. The last group may be shorter, so a tensor
 * with packed state is cut only between groups. */
#define EBB_STATE_GROUP 32

/* `count` elements of each array. They must not overlap, and need only their elements' alignment;
 * `parameter` needs none. */
typedef struct ebb_adamw_arrays {
    size_t struct_size; /* sizeof(ebb_adamw_arrays) */
    size_t count;
    ebb_dtype dtype;          /* of `parameter` */
    ebb_dtype gradient_dtype; /* `dtype`, or EBB_F32 */
    void *parameter;
    const void *gradient;
    float *exp_avg;
    float *exp_avg_sq;
    float *max_exp_avg_sq; /* not NULL: amsgrad */
    /* The fp32 weights behind a bf16 or fp16 parameter; NULL for fp32. An element that does not
     * round to its parameter is replaced by it first. So the master weights follow whatever is
     * loaded into the parameter, and may start as zeros. */
    float *master;

    /* Packed state. An update takes either of these two sets in place of the fp32 arrays that it
     * stands for, which are then NULL. All may start as zeros. */

    /* For `master` of a bf16 parameter: the bits of the master weight less those of the parameter.
     * What is written into the parameter keeps this remainder, of at most half its last place. */
    int16_t *master_low;
    /* One for each group. The remainder of a tie that rounds toward zero is one too large for 16
     * bits, and these find such elements. If NULL, their master weights lose that one last place.
     */
    uint8_t *master_ties;

    /* For `exp_avg` and `exp_avg_sq`, which they round. With a group's scales s and t, the codes c
     * and d stand for s * c / (254 - |c|) and t * (d / 255)^2. If a moment is not finite, it
     * becomes NaN in its whole group. */
    int8_t *exp_avg_codes;
    uint8_t *exp_avg_sq_codes;
    float *moment_scales; /* s and t for each group */
} ebb_adamw_arrays;

/* Updates the arrays in place. On failure they are unchanged. */
EBB_API ebb_status ebb_adamw_update(const ebb_adamw_options *options,
                                    const ebb_adamw_arrays *arrays);

/* Each set of packed arrays that is given is filled from its fp32 arrays, or fills them. Only
 * unpacking master weights reads `parameter`, and neither reads `gradient`. Packing what was
 * unpacked changes no later result. On failure the arrays are unchanged. */
EBB_API ebb_status ebb_adamw_pack(const ebb_adamw_arrays *arrays);
EBB_API ebb_status ebb_adamw_unpack(const ebb_adamw_arrays *arrays);

/* Squares are summed in tiles of this many elements. */
#define EBB_NORM_TILE 65536

/* Stores the sum of squares of each tile of `values` in `sums`, which has room for
 * ceil(count / EBB_NORM_TILE). Adding the tiles in order gives a norm that does not depend on how
 * a tensor was cut, as long as the cuts fall between tiles. */
EBB_API ebb_status ebb_sum_squares(const void *values, ebb_dtype dtype, size_t count, double *sums);

#ifdef __cplusplus
}
#endif

#endif
