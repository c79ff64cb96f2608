/* The planner, on the tables of a trace. */
#include "binding.h"

#include <stdlib.h>

#include "base/error.h"
#include "plan/plan.h"

typedef int row_reader(PyObject *row, void *item);

typedef struct table {
    row_reader *read_row;
    size_t item_bytes;
    void *items;
    size_t count;
} table;

typedef struct tables {
    table points, pieces, uses, tiers;
} tables;

static int to_uint64(PyObject *number, void *result) {
    *(uint64_t *)result = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

/* For indices and enums. What is too large saturates, and the planner then refuses it by name. */
static int to_uint32(PyObject *number, void *result) {
    _Static_assert(sizeof(ebb_phase) == sizeof(uint32_t), "enums are stored as 32 bits");
    uint64_t wide = 0;
    int succeeded = to_uint64(number, &wide);
    *(uint32_t *)result = wide < UINT32_MAX ? (uint32_t)wide : UINT32_MAX;
    return succeeded;
}

static int read_point(PyObject *row, void *item) {
    ebb_point *point = item;
    return PyArg_Parse(row, "(O&O&O&)", to_uint64, &point->compute_ns, to_uint64,
                       &point->unmovable_bytes, to_uint32, &point->phase);
}

static int read_piece(PyObject *row, void *item) {
    ebb_traced_piece *piece = item;
    return PyArg_Parse(row, "(O&O&O&)", to_uint64, &piece->size_bytes, to_uint32, &piece->role,
                       to_uint32, &piece->placement);
}

static int read_use(PyObject *row, void *item) {
    ebb_use *use = item;
    return PyArg_Parse(row, "(O&O&O&O&O&)", to_uint32, &use->piece, to_uint32, &use->first_point,
                       to_uint32, &use->last_point, to_uint32, &use->access, to_uint32,
                       &use->fetch_point);
}

static int read_tier(PyObject *row, void *item) {
    ebb_tier *tier = item;
    return PyArg_Parse(row, "(O&ddd)", to_uint64, &tier->capacity_bytes, &tier->read_bytes_per_s,
                       &tier->write_bytes_per_s, &tier->handling_ns_per_byte);
}

static int read_table(PyObject *rows, void *result) {
    table *self = result;
    Py_ssize_t count = PySequence_Size(rows);
    if (count < 0) {
        return 0;
    }
    self->count = (size_t)count;
    self->items = calloc(self->count + 1, self->item_bytes);
    int succeeded = self->items || PyErr_NoMemory();
    for (size_t i = 0; succeeded && i < self->count; i++) {
        PyObject *row = PySequence_GetItem(rows, (Py_ssize_t)i);
        succeeded = row && self->read_row(row, (char *)self->items + i * self->item_bytes);
        Py_XDECREF(row);
    }
    return succeeded;
}

static tables empty_tables(void) {
    return (tables){.points = {.read_row = read_point, .item_bytes = sizeof(ebb_point)},
                    .pieces = {.read_row = read_piece, .item_bytes = sizeof(ebb_traced_piece)},
                    .uses = {.read_row = read_use, .item_bytes = sizeof(ebb_use)},
                    .tiers = {.read_row = read_tier, .item_bytes = sizeof(ebb_tier)}};
}

static void free_tables(const tables *input) {
    free(input->points.items);
    free(input->pieces.items);
    free(input->uses.items);
    free(input->tiers.items);
}

static ebb_trace trace_of(const tables *input) {
    return (ebb_trace){input->points.items, input->pieces.items, input->uses.items,
                       input->points.count, input->pieces.count, input->uses.count};
}

static PyObject *plan_need(PyObject *Py_UNUSED(module), PyObject *args) {
    tables input = empty_tables();
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&O&O&", read_table, &input.points, read_table, &input.pieces,
                         read_table, &input.uses)) {
        ebb_trace trace = trace_of(&input);
        ebb_need need;
        ebb_status status;
        EBB_WITHOUT_GIL(status = ebb_plan_need(&trace, &need));
        result = status == EBB_OK
                     ? Py_BuildValue("(KI)", (unsigned long long)need.bytes, need.point)
                     : ebb_py_raise(status);
    }
    free_tables(&input);
    return result;
}

static ebb_status plan_and_simulate(const tables *input, ebb_plan_options *options,
                                    ebb_forecast *forecast) {
    ebb_trace trace = trace_of(input);
    ebb_plan plan;
    options->tier_count = input->tiers.count;
    for (size_t i = 0; i < options->tier_count && i < EBB_MAX_TIERS; i++) {
        options->tiers[i] = ((const ebb_tier *)input->tiers.items)[i];
    }
    EBB_TRY(ebb_plan_make(&trace, options, &plan));
    ebb_status status = ebb_simulate(&trace, options, &plan, forecast);
    ebb_plan_free(&plan);
    return status;
}

static PyObject *forecast_object(const ebb_forecast *forecast) {
    typedef unsigned long long count;
    const uint64_t *stalls = forecast->phase_stall_ns;
    return Py_BuildValue("(K(KKK)KKK)", (count)forecast->step_ns, (count)stalls[EBB_PHASE_FORWARD],
                         (count)stalls[EBB_PHASE_BACKWARD], (count)stalls[EBB_PHASE_UPDATE],
                         (count)forecast->peak_bytes[0], (count)forecast->read_bytes,
                         (count)forecast->written_bytes);
}

static PyObject *plan_forecast(PyObject *Py_UNUSED(module), PyObject *args) {
    tables input = empty_tables();
    ebb_plan_options options = {0};
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&O&O&O&O&O&", read_table, &input.points, read_table, &input.pieces,
                         read_table, &input.uses, read_table, &input.tiers, to_uint64,
                         &options.margin_bytes, to_uint32, &options.strategy)) {
        ebb_forecast forecast;
        ebb_status status;
        EBB_WITHOUT_GIL(status = plan_and_simulate(&input, &options, &forecast));
        result = status == EBB_OK ? forecast_object(&forecast) : ebb_py_raise(status);
    }
    free_tables(&input);
    return result;
}

PyMethodDef ebb_py_plan_methods[] = {
    EBB_METHOD(plan_need), EBB_METHOD(plan_forecast), {NULL, NULL, 0, NULL}};
