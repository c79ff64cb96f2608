/* A group's ties form a list. Its entry in `master_ties` is the place of the first, counted from 1,
 * and each tie, whose remainder is known, has the place of the next in `master_low`. 0 ends it. */
#include "optim/packing.h"

#include <math.h>

#include "base/half.h"
#include "base/numbers.h"

enum {
    TILE_ELEMENTS = 8 * EBB_STATE_GROUP
};

static void *after(const void *array, size_t size_bytes) {
    return array ? (char *)array + size_bytes : NULL;
}

static ebb_adamw_arrays part_of(const ebb_adamw_arrays *arrays, size_t begin, size_t end) {
    ebb_adamw_arrays part = *arrays;
    size_t group = begin / EBB_STATE_GROUP;
    part.count = end - begin;
    part.parameter = after(part.parameter, begin * ebb_dtype_bytes(part.dtype));
    part.gradient = after(part.gradient, begin * ebb_dtype_bytes(part.gradient_dtype));
    part.exp_avg = after(part.exp_avg, begin * sizeof(float));
    part.exp_avg_sq = after(part.exp_avg_sq, begin * sizeof(float));
    part.max_exp_avg_sq = after(part.max_exp_avg_sq, begin * sizeof(float));
    part.master = after(part.master, begin * sizeof(float));
    part.master_low = after(part.master_low, begin * sizeof(int16_t));
    part.master_ties = after(part.master_ties, group);
    part.exp_avg_codes = after(part.exp_avg_codes, begin);
    part.exp_avg_sq_codes = after(part.exp_avg_sq_codes, begin);
    part.moment_scales = after(part.moment_scales, 2 * group * sizeof(float));
    return part;
}

static uint16_t parameter_at(const ebb_adamw_arrays *arrays, size_t i) {
    uint16_t half;
    memcpy(&half, (const char *)arrays->parameter + i * sizeof half, sizeof half);
    return half;
}

/* A list only goes forward and stays in its group, whatever the arrays hold. */
static void restore_ties(const ebb_adamw_arrays *arrays) {
    for (size_t first = 0; first < arrays->count; first += EBB_STATE_GROUP) {
        size_t length = ebb_min(EBB_STATE_GROUP, arrays->count - first);
        size_t place = arrays->master_ties[first / EBB_STATE_GROUP];
        for (size_t last = 0; place > last && place <= length;) {
            size_t i = first + place - 1;
            arrays->master[i] = ebb_f32_from_bits((uint32_t)parameter_at(arrays, i) << 16 | 0x8000);
            last = place;
            place = (uint16_t)arrays->master_low[i];
        }
    }
}

static void list_ties(const ebb_adamw_arrays *arrays) {
    for (size_t i = arrays->count; i-- > 0;) {
        if (EBB_IS_LOW_TIE(ebb_f32_bits(arrays->master[i]))) {
            uint8_t *head = &arrays->master_ties[i / EBB_STATE_GROUP];
            arrays->master_low[i] = *head;
            *head = (uint8_t)(i % EBB_STATE_GROUP + 1);
        }
    }
}

static void unpack(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays) {
    if (arrays->master_low) {
        kernels->join(arrays, 0);
    }
    if (arrays->master_low && arrays->master_ties) {
        restore_ties(arrays);
    }
    if (arrays->moment_scales) {
        kernels->decode(arrays, 0);
    }
}

static void pack(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays) {
    if (arrays->master_low && arrays->master_ties) {
        memset(arrays->master_ties, 0, ebb_divide_up(arrays->count, EBB_STATE_GROUP));
    }
    if (arrays->master_low && kernels->split(arrays, 0) && arrays->master_ties) {
        list_ties(arrays);
    }
    if (arrays->moment_scales) {
        kernels->encode(arrays, 0);
    }
}

void ebb_update_in_tiles(const ebb_optim_kernels *kernels, const ebb_adamw_factors *factors,
                         const ebb_adamw_arrays *arrays, size_t begin, size_t end) {
    _Alignas(64) float master[TILE_ELEMENTS], moments[2][TILE_ELEMENTS];
    _Alignas(64) unsigned char aligned[TILE_ELEMENTS * sizeof(float)];
    size_t element_bytes = ebb_dtype_bytes(arrays->dtype);
    /* Weights that are mapped from a checkpoint lie wherever its header ended. */
    bool is_aligned = (uintptr_t)arrays->parameter % element_bytes == 0;
    for (size_t at = begin; at < end; at += TILE_ELEMENTS) {
        ebb_adamw_arrays tile = part_of(arrays, at, ebb_min(at + TILE_ELEMENTS, end));
        char *parameter = (char *)arrays->parameter + at * element_bytes;
        if (!is_aligned) {
            tile.parameter = memcpy(aligned, parameter, tile.count * element_bytes);
        }
        tile.master = tile.master_low ? master : tile.master;
        tile.exp_avg = tile.moment_scales ? moments[0] : tile.exp_avg;
        tile.exp_avg_sq = tile.moment_scales ? moments[1] : tile.exp_avg_sq;
        unpack(kernels, &tile);
        kernels->update(factors, &tile, 0, tile.count);
        pack(kernels, &tile);
        if (!is_aligned) {
            memcpy(parameter, aligned, tile.count * element_bytes);
        }
    }
}

void ebb_pack_range(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays, size_t begin,
                    size_t end) {
    ebb_adamw_arrays part = part_of(arrays, begin, end);
    pack(kernels, &part);
}

/* A parameter that was overwritten may not go with its remainder, as zero does not with a negative
 * one. An update would then take the parameter, and so does this. */
void ebb_unpack_range(const ebb_optim_kernels *kernels, const ebb_adamw_arrays *arrays,
                      size_t begin, size_t end) {
    ebb_adamw_arrays part = part_of(arrays, begin, end);
    unpack(kernels, &part);
    for (size_t i = 0; part.master_low && i < part.count; i++) {
        uint16_t parameter = parameter_at(&part, i);
        if (isnan(part.master[i]) || ebb_f32_to_bf16(part.master[i]) != parameter) {
            part.master[i] = ebb_bf16_to_f32(parameter);
        }
    }
}
