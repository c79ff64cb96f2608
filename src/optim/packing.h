/* Updates packed state a tile at a time, by way of fp32 arrays that stay in the cache. So there is
 * one kernel for the arithmetic, and a packed master weight has the bits of a whole one. */
#ifndef EBB_OPTIM_PACKING_H
#define EBB_OPTIM_PACKING_H

#include "optim/kernels.h"

/* These work on the elements from `begin`, the start of a group, up to `end`. The update also takes
 * arrays that are not packed, for the sake of a parameter that is not aligned. */
void ebb_update_in_tiles(const ebb_optim_kernels *kernels, const ebb_adamw_factors *factors,
                         const ebb_adamw_arrays *arrays, size_t begin, size_t end);
void ebb_pack_range(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays, size_t begin,
                    size_t end);
void ebb_unpack_range(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays,
                      size_t begin, size_t end);

#endif
