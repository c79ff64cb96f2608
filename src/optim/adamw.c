/* Checks the arguments, and shares the work of the kernels among threads. */
#include "ebbtide/adamw.h"

#include <fenv.h>
#include <math.h>

#include "base/error.h"
#include "base/half.h"
#include "base/numbers.h"
#include "base/options.h"
#include "optim/packing.h"

/* Threads take pieces as they become free, so one that shares its core with I/O delays nobody. */
#define PIECE_ELEMENTS ((size_t)16384)

static const ebb_optim_kernels *const variants[EBB_ISA_COUNT] = EBB_VARIANTS(ebb_optim);

/* Runs a statement on all threads, if there is enough work. Flushing denormals is a setting of each
 * thread, and would make the bits depend on which thread took a piece. */
#define PRAGMA(words) _Pragma(#words)
#define ON_THREADS(is_worth_it, statement)  \
    PRAGMA(omp parallel if (is_worth_it)) { \
        fenv_t previous;                    \
        fegetenv(&previous);                \
        fesetenv(FE_DFL_ENV);               \
        statement;                          \
        fesetenv(&previous);                \
    }

/* Inside that, shares out a statement for each piece, from `begin` up to `end`. */
#define EACH_PIECE(count, length, statement)                     \
    PRAGMA(omp for schedule(guided) nowait)                      \
    for (size_t begin = 0; begin < (count); begin += (length)) { \
        size_t end = ebb_min(begin + (length), (count));         \
        statement;                                               \
    }

#define IN_PIECES(count, length, statement) \
    ON_THREADS((count) > (length), EACH_PIECE(count, length, statement))

static ebb_status check_below(const char *name, double value, double limit) {
    if (value >= 0 && value < limit) {
        return EBB_OK;
    }
    return ebb_fail(EBB_INVALID, "%s must be at least 0 and below %g; it is %g", name, limit,
                    value);
}

/* A learning rate schedule may take these below zero, and PyTorch goes along. */
static ebb_status check_finite(const char *name, double value) {
    return isfinite(value) ? EBB_OK
                           : ebb_fail(EBB_INVALID, "%s must be finite; it is %g", name, value);
}

/* Any gradient_scale passes: clipping a gradient that is not finite gives NaN, as in PyTorch. */
static ebb_status check_options(const ebb_adamw_options *options) {
    EBB_TRY(check_finite("lr", options->lr));
    EBB_TRY(check_below("beta1", options->beta1, 1));
    EBB_TRY(check_below("beta2", options->beta2, 1));
    EBB_TRY(check_below("eps", options->eps, INFINITY));
    EBB_TRY(check_finite("weight_decay", options->weight_decay));
    if (options->step == 0) {
        return ebb_fail(EBB_INVALID, "step counts this update, so it cannot be 0");
    }
    return EBB_OK;
}

static ebb_status check_dtype(ebb_dtype dtype) {
    if (dtype != EBB_F32 && dtype != EBB_BF16 && dtype != EBB_F16) {
        return ebb_fail(EBB_INVALID, "%d is not an ebb_dtype", (int)dtype);
    }
    return EBB_OK;
}

static ebb_status check_array(const char *name, const void *array, size_t element_bytes) {
    EBB_TRY(ebb_check_given(array, name));
    if ((uintptr_t)array % element_bytes != 0) {
        return ebb_fail(EBB_INVALID, "%s is not aligned to %zu bytes", name, element_bytes);
    }
    return EBB_OK;
}

static bool has_codes(const ebb_adamw_arrays *arrays) {
    return arrays->exp_avg_codes || arrays->exp_avg_sq_codes || arrays->moment_scales;
}

static bool has_low(const ebb_adamw_arrays *arrays) {
    return arrays->master_low || arrays->master_ties;
}

static ebb_status check_packed(const ebb_adamw_arrays *arrays) {
    if (has_codes(arrays)) {
        EBB_TRY(check_array("exp_avg_codes", arrays->exp_avg_codes, 1));
        EBB_TRY(check_array("exp_avg_sq_codes", arrays->exp_avg_sq_codes, 1));
        EBB_TRY(check_array("moment_scales", arrays->moment_scales, sizeof(float)));
    }
    if (has_low(arrays) && arrays->dtype != EBB_BF16) {
        return ebb_fail(EBB_INVALID, "only a bf16 parameter takes master_low");
    }
    return has_low(arrays) ? check_array("master_low", arrays->master_low, sizeof(int16_t))
                           : EBB_OK;
}

static ebb_status check_moments(const ebb_adamw_arrays *arrays) {
    EBB_TRY(check_array("exp_avg", arrays->exp_avg, sizeof(float)));
    return check_array("exp_avg_sq", arrays->exp_avg_sq, sizeof(float));
}

static ebb_status check_arrays(const ebb_adamw_arrays *arrays) {
    EBB_TRY(check_dtype(arrays->dtype));
    if (arrays->gradient_dtype != arrays->dtype && arrays->gradient_dtype != EBB_F32) {
        return ebb_fail(EBB_INVALID, "gradient_dtype must be the parameter's type or EBB_F32");
    }
    if (arrays->count == 0) {
        return EBB_OK;
    }
    EBB_TRY(check_array("parameter", arrays->parameter, 1));
    EBB_TRY(check_array("gradient", arrays->gradient, ebb_dtype_bytes(arrays->gradient_dtype)));
    EBB_TRY(check_packed(arrays));
    if ((has_codes(arrays) && (arrays->exp_avg || arrays->exp_avg_sq)) ||
        (has_low(arrays) && arrays->master)) {
        return ebb_fail(EBB_INVALID, "an update takes state packed or in fp32, but not both");
    }
    EBB_TRY(has_codes(arrays) ? EBB_OK : check_moments(arrays));
    if (arrays->max_exp_avg_sq) {
        EBB_TRY(check_array("max_exp_avg_sq", arrays->max_exp_avg_sq, sizeof(float)));
    }
    if (arrays->dtype != EBB_F32 && !has_low(arrays)) {
        return check_array("master", arrays->master, sizeof(float));
    }
    return arrays->master ? ebb_fail(EBB_INVALID, "an fp32 parameter takes no master") : EBB_OK;
}

static ebb_adamw_factors factors_of(const ebb_adamw_options *options) {
    double step = (double)options->step;
    bool from_gradient = options->beta1 <= 0.5;
    return (ebb_adamw_factors){
        .gradient_scale = (float)(options->gradient_scale * (options->maximize ? -1 : 1)),
        .round_gradient = options->round_gradient && options->gradient_scale != 1,
        .decay = (float)(1 - options->lr * options->weight_decay),
        .from_gradient = from_gradient,
        .blend = (float)(from_gradient ? -options->beta1 : 1 - options->beta1),
        .beta2 = (float)options->beta2,
        .one_minus_beta2 = (float)(1 - options->beta2),
        .step_size = (float)(options->lr / (1 - pow(options->beta1, step))),
        .root_correction = (float)(1 / sqrt(1 - pow(options->beta2, step))),
        .eps = (float)options->eps};
}

static void update_piece(const ebb_optim_kernels *kernels, const ebb_adamw_options *options,
                         const ebb_adamw_arrays *arrays, size_t begin, size_t end) {
    const ebb_adamw_factors factors = factors_of(options);
    bool is_aligned = (uintptr_t)arrays->parameter % ebb_dtype_bytes(arrays->dtype) == 0;
    if (is_aligned && !has_codes(arrays) && !has_low(arrays)) {
        kernels->update(&factors, arrays, begin, end);
    } else {
        ebb_update_in_tiles(kernels, &factors, arrays, begin, end);
    }
}

static void take_pieces(ebb_isa isa, const ebb_adamw_call *calls, size_t count) {
    for (const ebb_adamw_call *call = calls; call < calls + count; call++) {
        EACH_PIECE(call->arrays.count, PIECE_ELEMENTS,
                   update_piece(variants[isa], call->options, &call->arrays, begin, end))
    }
}

ebb_status ebb_adamw_update_all(ebb_isa isa, const ebb_adamw_call *calls, size_t count) {
    size_t element_count = 0;
    for (size_t i = 0; i < count; i++) {
        EBB_TRY(check_options(calls[i].options));
        EBB_TRY(check_arrays(&calls[i].arrays));
        element_count += calls[i].arrays.count;
    }
    if (element_count > 0) {
        ON_THREADS(element_count > PIECE_ELEMENTS, take_pieces(isa, calls, count))
    }
    return EBB_OK;
}

ebb_status ebb_adamw_update_on(ebb_isa isa, const ebb_adamw_options *options,
                               const ebb_adamw_arrays *arrays) {
    ebb_adamw_options our_options;
    ebb_adamw_call call = {.options = &our_options};
    EBB_TRY(ebb_options_copy(&our_options, sizeof our_options, options, "ebb_adamw_options"));
    EBB_TRY(ebb_options_copy(&call.arrays, sizeof call.arrays, arrays, "ebb_adamw_arrays"));
    return ebb_adamw_update_all(isa, &call, 1);
}

ebb_status ebb_adamw_update(const ebb_adamw_options *options, const ebb_adamw_arrays *arrays) {
    return ebb_adamw_update_on(ebb_os_best_isa(), options, arrays);
}

ebb_status ebb_adamw_convert_on(ebb_isa isa, const ebb_adamw_arrays *arrays, bool packs) {
    ebb_adamw_arrays ours;
    EBB_TRY(ebb_options_copy(&ours, sizeof ours, arrays, "ebb_adamw_arrays"));
    if (ours.count == 0) {
        return EBB_OK;
    }
    EBB_TRY(check_packed(&ours));
    EBB_TRY(has_codes(&ours) ? check_moments(&ours) : EBB_OK);
    EBB_TRY(has_low(&ours) ? check_array("master", ours.master, sizeof(float)) : EBB_OK);
    EBB_TRY(has_low(&ours) && !packs ? check_array("parameter", ours.parameter, 1) : EBB_OK);
    IN_PIECES(ours.count, PIECE_ELEMENTS,
              (packs ? ebb_pack_range : ebb_unpack_range)(variants[isa], &ours, begin, end))
    return EBB_OK;
}

ebb_status ebb_adamw_pack(const ebb_adamw_arrays *arrays) {
    return ebb_adamw_convert_on(ebb_os_best_isa(), arrays, true);
}

ebb_status ebb_adamw_unpack(const ebb_adamw_arrays *arrays) {
    return ebb_adamw_convert_on(ebb_os_best_isa(), arrays, false);
}

ebb_status ebb_scale_on(ebb_isa isa, void *values, ebb_dtype dtype, size_t count, double factor) {
    EBB_TRY(check_dtype(dtype));
    EBB_TRY(count ? check_array("values", values, ebb_dtype_bytes(dtype)) : EBB_OK);
    IN_PIECES(count, PIECE_ELEMENTS, variants[isa]->scale(values, dtype, begin, end, (float)factor))
    return EBB_OK;
}

static double sum_tile(const ebb_optim_kernels *kernels, const void *values, ebb_dtype dtype,
                       size_t begin, size_t end) {
    double lanes[EBB_SUM_LANES] = {0};
    kernels->add_squares(values, dtype, begin, end, lanes);
    double sum = 0;
    for (size_t lane = 0; lane < EBB_SUM_LANES; lane++) {
        sum += lanes[lane];
    }
    return isnan(sum) ? ebb_f32_from_bits(EBB_NAN_BITS) : sum;
}

ebb_status ebb_sum_squares_on(ebb_isa isa, const void *values, ebb_dtype dtype, size_t count,
                              double *sums) {
    EBB_TRY(check_dtype(dtype));
    if (count == 0) {
        return EBB_OK;
    }
    EBB_TRY(check_array("values", values, ebb_dtype_bytes(dtype)));
    EBB_TRY(check_array("sums", sums, _Alignof(double)));
    IN_PIECES(count, EBB_NORM_TILE,
              sums[begin / EBB_NORM_TILE] = sum_tile(variants[isa], values, dtype, begin, end))
    return EBB_OK;
}

ebb_status ebb_sum_squares(const void *values, ebb_dtype dtype, size_t count, double *sums) {
    return ebb_sum_squares_on(ebb_os_best_isa(), values, dtype, count, sums);
}
