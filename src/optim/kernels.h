/* The optimizer's kernels, one set for each instruction set. Each runs on the calling thread. */
#ifndef EBB_OPTIM_KERNELS_H
#define EBB_OPTIM_KERNELS_H

#include "ebbtide/adamw.h"
#include "os/cpu.h"

/* An element's square goes to partial sum (index % EBB_SUM_LANES), whatever the vector width. */
#define EBB_SUM_LANES 32

/* The only NaN that the kernels store. Processors and compilers differ in the sign and payload
 * that they pass on. */
#define EBB_NAN_BITS 0x7fc00000U

/* The options of one update, each worked out in double precision and rounded once. */
typedef struct ebb_adamw_factors {
    float gradient_scale; /* negated to maximize */
    bool round_gradient;  /* to its type, once it is scaled */
    float decay;          /* 1 - lr * weight_decay */
    /* The new m lies between m and g. As in PyTorch, it is reached from the nearer of the two by
     * adding blend * (g - m): the two weights then sum to exactly 1. */
    bool from_gradient;
    float blend; /* 1 - beta1 from m, -beta1 from g */
    float beta2;
    float one_minus_beta2;
    float step_size;       /* lr / (1 - beta1^step) */
    float root_correction; /* 1 / sqrt(1 - beta2^step) */
    float eps;
} ebb_adamw_factors;

/* The least scale of a group, 2^-100. No code then stands for a denormal, which could pack to
 * another code. */
#define EBB_LEAST_SCALE_BITS 0x0d800000U

/* Added to a small number, this leaves the nearest integer in the low bits. */
#define EBB_ROUNDER 0x1.8p23F

/* Whether the bits of a master weight, or a vector of them, are a tie that rounds toward zero. */
#define EBB_IS_LOW_TIE(bits) (((bits)&0x1ffff) == 0x8000)

typedef struct ebb_optim_kernels {
    /* Updates the elements from `begin` up to `end`. */
    void (*update)(const ebb_adamw_factors *factors, const ebb_adamw_arrays *arrays, size_t begin,
                   size_t end);
    /* Adds the squares of the elements from `begin`, a multiple of EBB_SUM_LANES, up to `end`. */
    void (*add_squares)(const void *values, ebb_dtype dtype, size_t begin, size_t end,
                        double lanes[EBB_SUM_LANES]);
    /* Multiplies the elements from `begin` up to `end`, in fp32. */
    void (*scale)(void *values, ebb_dtype dtype, size_t begin, size_t end, float factor);

    /* These convert from `begin`, the start of a group, up to the arrays' count. The first two know
     * nothing of `master_ties`: `split` returns whether there is a tie, and gives it INT16_MAX. */
    void (*join)(const ebb_adamw_arrays *arrays, size_t begin);
    bool (*split)(const ebb_adamw_arrays *arrays, size_t begin);
    void (*decode)(const ebb_adamw_arrays *arrays, size_t begin);
    void (*encode)(const ebb_adamw_arrays *arrays, size_t begin);
} ebb_optim_kernels;

extern const ebb_optim_kernels ebb_optim_plain, ebb_optim_neon, ebb_optim_avx2, ebb_optim_avx512;

/* The public functions, on any instruction set that the processor has. */
ebb_status ebb_adamw_update_on(ebb_isa isa, const ebb_adamw_options *options,
                               const ebb_adamw_arrays *arrays);
ebb_status ebb_adamw_convert_on(ebb_isa isa, const ebb_adamw_arrays *arrays, bool packs);
ebb_status ebb_sum_squares_on(ebb_isa isa, const void *values, ebb_dtype dtype, size_t count,
                              double *sums);

/* The arguments of one ebb_adamw_update(), both of this release's size. */
typedef struct ebb_adamw_call {
    const ebb_adamw_options *options;
    ebb_adamw_arrays arrays;
} ebb_adamw_call;

/* Makes all the calls or none. They share no array that is written, so no thread waits for another
 * between two of them. */
ebb_status ebb_adamw_update_all(ebb_isa isa, const ebb_adamw_call *calls, size_t count);

/* Multiplies values in place, to the bits that an update with `round_gradient` works with. */
ebb_status ebb_scale_on(ebb_isa isa, void *values, ebb_dtype dtype, size_t count, double factor);

#endif
