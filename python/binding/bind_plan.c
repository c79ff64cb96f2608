/* The planner, on the tables of a trace. Each table is the bytes of an array of its struct. */
#include "binding.h"

#include <string.h>

#include "base/numbers.h"
#include "plan/remedy.h"

/* Converter from a tuple of the points, the pieces and the uses. */
static int parse_trace(PyObject *tables, void *result) {
    ebb_trace *trace = result;
    Py_ssize_t sizes[3] = {0};
    int parsed = PyArg_ParseTuple(tables, "y#y#y#", &trace->points, &sizes[0], &trace->pieces,
                                  &sizes[1], &trace->uses, &sizes[2]);
    trace->point_count = (size_t)sizes[0] / sizeof(ebb_point);
    trace->piece_count = (size_t)sizes[1] / sizeof(ebb_traced_piece);
    trace->use_count = (size_t)sizes[2] / sizeof(ebb_use);
    return parsed;
}

static PyObject *plan_need(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_trace trace;
    ebb_need need;
    EBB_PARSE("O&", parse_trace, &trace)
    return EBB_CALL(ebb_plan_need(&trace, &need)) ? Py_BuildValue("(kI)", need.bytes, need.point)
                                                  : NULL;
}

/* Converter from a tuple of the tiers, the margin and the strategy. */
static int parse_options(PyObject *tuple, void *result) {
    ebb_plan_options *options = result;
    const char *tiers = NULL;
    Py_ssize_t tier_bytes = 0;
    *options = (ebb_plan_options){0};
    if (!PyArg_ParseTuple(tuple, "y#ki", &tiers, &tier_bytes, &options->margin_bytes,
                          &options->strategy)) {
        return 0;
    }
    memcpy(options->tiers, tiers, ebb_min((size_t)tier_bytes, sizeof options->tiers));
    options->tier_count = (size_t)tier_bytes / sizeof(ebb_tier);
    options->has_duplex_link = options->tier_count == EBB_LEVEL_COUNT;
    return 1;
}

static PyObject *plan_forecast(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_trace trace;
    ebb_plan_options options;
    EBB_PARSE("O&O&", parse_trace, &trace, parse_options, &options)
    ebb_forecast got;
    const uint64_t *stalls = got.phase_stall_ns;
    return EBB_CALL(ebb_predict(&trace, &options, &got))
               ? Py_BuildValue("(k(kkk)kkk)", got.step_ns, stalls[EBB_PHASE_FORWARD],
                               stalls[EBB_PHASE_BACKWARD], stalls[EBB_PHASE_UPDATE],
                               got.peak_bytes[0], got.read_bytes, got.written_bytes)
               : NULL;
}

static PyObject *plan_remedy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_trace trace;
    ebb_plan_options options;
    int may_overlap = 0;
    int may_update_in_backward = 0;
    ebb_remedy_limits limits = {0};
    EBB_PARSE("O&O&pp(kk)d", parse_trace, &trace, parse_options, &options, &may_overlap,
              &may_update_in_backward, &limits.spare_bytes[0], &limits.spare_bytes[1],
              &limits.state_saving)
    limits.may_overlap = may_overlap;
    limits.may_update_in_backward = may_update_in_backward;
    ebb_prescription got;
    return EBB_CALL(ebb_find_remedy(&trace, &options, &limits, &got))
               ? Py_BuildValue("(ikkk)", (int)got.remedy, got.added_bytes, got.step_ns,
                               got.changed_step_ns)
               : NULL;
}

PyMethodDef ebb_py_plan_methods[] = {EBB_METHOD(plan_need),
                                     EBB_METHOD(plan_forecast),
                                     EBB_METHOD(plan_remedy),
                                     {NULL, NULL, 0, NULL}};
