#include "moe/checks.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/numbers.h"

#define MOST_ELEMENTS (SIZE_MAX / 32)

static ebb_status check_size(size_t rows, size_t columns, const char *name) {
    if (rows > MOST_ELEMENTS || (rows && columns > MOST_ELEMENTS / rows)) {
        return ebb_fail(EBB_INVALID, "%s is too large: %zu x %zu", name, rows, columns);
    }
    return EBB_OK;
}

ebb_status ebb_check_array(const void *array, size_t rows, size_t columns, const char *name) {
    EBB_TRY(rows && columns ? ebb_check_given(array, name) : EBB_OK);
    return check_size(rows, columns, name);
}

ebb_status ebb_check_indices(const int64_t *indices, size_t rows, size_t columns, int64_t lowest,
                             size_t limit, const char *name) {
    EBB_TRY(ebb_check_array(indices, rows, columns, name));
    for (size_t i = 0; i < rows * columns; i++) {
        if (indices[i] < lowest || indices[i] >= (int64_t)limit) {
            return ebb_fail(EBB_INVALID,
                            "%s[%zu] is %" PRId64 ", out of the range %" PRId64 "..%" PRId64, name,
                            i, indices[i], lowest, (int64_t)limit - 1);
        }
    }
    return EBB_OK;
}

ebb_status ebb_check_matrix(const ebb_moe_matrix *matrix, const char *name) {
    EBB_TRY(ebb_check_given(matrix, name));
    if ((unsigned)matrix->dtype > EBB_F16) {
        return ebb_fail(EBB_INVALID, "%s has the unknown type %d", name, (int)matrix->dtype);
    }
    EBB_TRY(check_size(matrix->rows, matrix->row_stride, name));
    return ebb_check_array(matrix->data, matrix->rows, matrix->columns, name);
}

ebb_status ebb_check_matrix_like(const ebb_moe_matrix *matrix, const char *name,
                                 const ebb_moe_matrix *other, const char *other_name) {
    EBB_TRY(ebb_check_matrix(matrix, name));
    if (matrix->dtype != other->dtype) {
        return ebb_fail(EBB_INVALID, "%s and %s differ in type", name, other_name);
    }
    if (matrix->columns != other->columns) {
        return ebb_fail(EBB_INVALID, "%s has %zu columns, but %s has %zu", name, matrix->columns,
                        other_name, other->columns);
    }
    return EBB_OK;
}

static uintptr_t end_address(const ebb_moe_matrix *matrix) {
    size_t span = (matrix->rows - 1) * matrix->row_stride + matrix->columns;
    return (uintptr_t)matrix->data + span * ebb_dtype_bytes(matrix->dtype);
}

ebb_status ebb_check_output(const ebb_moe_matrix *output, const char *name,
                            const ebb_moe_matrix *input, const char *input_name) {
    EBB_TRY(ebb_check_matrix_like(output, name, input, input_name));
    if (output->rows > 1 && output->row_stride < output->columns) {
        return ebb_fail(EBB_INVALID, "the rows of %s overlap each other", name);
    }
    if (output->rows && input->rows && output->columns &&
        (uintptr_t)output->data < end_address(input) &&
        (uintptr_t)input->data < end_address(output)) {
        return ebb_fail(EBB_INVALID, "%s and %s overlap in memory", name, input_name);
    }
    return EBB_OK;
}
