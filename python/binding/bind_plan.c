/* The planner, on the tables of a trace. Each table is the bytes of an array of its struct. */
#include "binding.h"

#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "plan/plan.h"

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

static ebb_status plan_and_simulate(const ebb_trace *trace, const ebb_plan_options *options,
                                    ebb_forecast *forecast) {
    ebb_plan plan;
    EBB_TRY(ebb_plan_make(trace, options, &plan));
    ebb_status status = ebb_simulate(trace, options, &plan, forecast);
    ebb_plan_free(&plan);
    return status;
}

static PyObject *plan_forecast(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_trace trace;
    ebb_plan_options options = {0};
    const char *tiers = NULL;
    Py_ssize_t tier_bytes = 0;
    EBB_PARSE("O&y#ki", parse_trace, &trace, &tiers, &tier_bytes, &options.margin_bytes,
              &options.strategy)
    memcpy(options.tiers, tiers, ebb_min((size_t)tier_bytes, sizeof options.tiers));
    options.tier_count = (size_t)tier_bytes / sizeof(ebb_tier);
    ebb_forecast got;
    const uint64_t *stalls = got.phase_stall_ns;
    return EBB_CALL(plan_and_simulate(&trace, &options, &got))
               ? Py_BuildValue("(k(kkk)kkk)", got.step_ns, stalls[EBB_PHASE_FORWARD],
                               stalls[EBB_PHASE_BACKWARD], stalls[EBB_PHASE_UPDATE],
                               got.peak_bytes[0], got.read_bytes, got.written_bytes)
               : NULL;
}

PyMethodDef ebb_py_plan_methods[] = {
    EBB_METHOD(plan_need), EBB_METHOD(plan_forecast), {NULL, NULL, 0, NULL}};
