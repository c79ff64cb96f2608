/* The report of either memory, and its last step, as plain Python data. */
#include <stdlib.h>

#include "calls.h"

typedef unsigned long long count;
typedef PyObject *row_maker(const ebb_step_trace *step, size_t index);

static PyObject *tier_row(const ebb_step_trace *step, size_t index) {
    const ebb_tier *tier = &step->options.tiers[index];
    return Py_BuildValue("(Kddd)", (count)tier->capacity_bytes, tier->read_bytes_per_s,
                         tier->write_bytes_per_s, tier->handling_ns_per_byte);
}

static PyObject *point_row(const ebb_step_trace *step, size_t index) {
    const ebb_point *point = &step->trace.points[index];
    return Py_BuildValue("(KKi)", (count)point->compute_ns, (count)point->unmovable_bytes,
                         (int)point->phase);
}

static PyObject *piece_row(const ebb_step_trace *step, size_t index) {
    const ebb_traced_piece *piece = &step->trace.pieces[index];
    return Py_BuildValue("(Kii)", (count)piece->size_bytes, (int)piece->role,
                         (int)piece->placement);
}

static PyObject *use_row(const ebb_step_trace *step, size_t index) {
    const ebb_use *use = &step->trace.uses[index];
    return Py_BuildValue("(IIIiI)", use->piece, use->first_point, use->last_point, (int)use->access,
                         use->fetch_point);
}

/* A trace file has one more than it has points, for the end of the step. */
static PyObject *sample_row(const ebb_step_trace *step, size_t index) {
    _Static_assert(EBB_ROLE_COUNT == 4, "a new role is a new version of the trace file");
    const ebb_sample *origin = &step->samples[0];
    const ebb_sample *sample = &step->samples[index - (index == step->trace.point_count)];
    const uint64_t *resident = sample->resident_bytes;
    return Py_BuildValue("(KKKKKKKKK)", (count)sample->start_ns, (count)sample->stall_ns,
                         (count)(sample->read_bytes - origin->read_bytes),
                         (count)(sample->written_bytes - origin->written_bytes),
                         (count)sample->unmovable_bytes, (count)resident[0], (count)resident[1],
                         (count)resident[2], (count)resident[3]);
}

static bool add_table(PyObject *dict, const char *name, const ebb_step_trace *step,
                      size_t row_count, row_maker *make_row) {
    PyObject *table = PyList_New((Py_ssize_t)row_count);
    bool succeeded = table != NULL;
    for (size_t i = 0; succeeded && i < row_count; i++) {
        PyObject *row = make_row(step, i);
        succeeded = row && PyList_SetItem(table, (Py_ssize_t)i, row) == 0;
    }
    succeeded = succeeded && PyDict_SetItemString(dict, name, table) == 0;
    Py_XDECREF(table);
    return succeeded;
}

/* ebbtide/_trace/trace.py describes the layout. */
static PyObject *step_fields(const ebb_step_trace *step, bool knows_the_disk) {
    const ebb_trace *trace = &step->trace;
    PyObject *dict = Py_BuildValue(
        "{sKsKsisN}", "budget_bytes", (count)step->options.tiers[0].capacity_bytes, "margin_bytes",
        (count)step->options.margin_bytes, "strategy", (int)step->options.strategy,
        "knows_the_disk", PyBool_FromLong(knows_the_disk));
    if (dict && !(add_table(dict, "tiers", step, step->options.tier_count, tier_row) &&
                  add_table(dict, "points", step, trace->point_count, point_row) &&
                  add_table(dict, "pieces", step, trace->piece_count, piece_row) &&
                  add_table(dict, "uses", step, trace->use_count, use_row) &&
                  add_table(dict, "samples", step, trace->point_count + 1, sample_row))) {
        Py_CLEAR(dict);
    }
    return dict;
}

static PyObject *last_step(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_step_trace *step = NULL;
    ebb_report got;
    EBB_PARSE("")
    EBB_WITHOUT_GIL(ebb_sched_report(caller.sched, &got));
    PyObject *fields = EBB_CALL(&caller, ebb_sched_last_step(caller.sched, &step))
                           ? step_fields(step, got.disk_read_bytes_per_s > 0)
                           : NULL;
    free(step);
    return fields;
}

#define NUMBER(name, value) name, (count)(value)
#define FIELD(from, name) NUMBER(#name, (from).name)

static PyObject *role_fields(ebb_role_counts role) {
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsKsKsKsKsK}", NUMBER("device_bytes", role.bytes[EBB_ON_DEVICE]),
        NUMBER("peak_device_bytes", role.peak_bytes[EBB_ON_DEVICE]),
        NUMBER("ram_bytes", role.bytes[EBB_IN_RAM]),
        NUMBER("peak_ram_bytes", role.peak_bytes[EBB_IN_RAM]),
        NUMBER("disk_bytes", role.bytes[EBB_ON_DISK]),
        NUMBER("peak_disk_bytes", role.peak_bytes[EBB_ON_DISK]), FIELD(role, total_bytes),
        FIELD(role, to_host_bytes), FIELD(role, to_device_bytes), FIELD(role, mapped_bytes),
        FIELD(role, written_bytes), FIELD(role, read_bytes));
}

static PyObject *report(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_report got;
    EBB_PARSE("")
    EBB_WITHOUT_GIL(ebb_sched_report(caller.sched, &got));
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsKsKsKsKsKsKsKsdsdsdsNsNs(NNNN)}", FIELD(got, budget_bytes),
        FIELD(got, peak_bytes), FIELD(got, peak_reserved_bytes), FIELD(got, margin_bytes),
        FIELD(got, needed_bytes), FIELD(got, pinned_bytes),
        NUMBER("peak_pinned_bytes", got.pinned_peak_bytes),
        NUMBER("peak_pageable_bytes", got.pageable_peak_bytes), FIELD(got, swap_bytes),
        FIELD(got, steps), FIELD(got, missed_bytes), FIELD(got, overshoots), FIELD(got, state_mode),
        FIELD(got, favoured_mode), "stall_seconds", (double)got.stall_ns / 1e9,
        "to_host_bytes_per_second", got.to_host_bytes_per_s, "to_device_bytes_per_second",
        got.to_device_bytes_per_s, "planned", PyBool_FromLong(got.planned), "swap_in_memory",
        PyBool_FromLong(got.swap_in_memory), "roles", role_fields(got.roles[EBB_ROLE_ACTIVATION]),
        role_fields(got.roles[EBB_ROLE_PARAMETER]), role_fields(got.roles[EBB_ROLE_GRADIENT]),
        role_fields(got.roles[EBB_ROLE_OPTIMIZER]));
}

PyMethodDef ebb_py_report_methods[] = {
    EBB_METHOD(last_step), EBB_METHOD(report), {NULL, NULL, 0, NULL}};
