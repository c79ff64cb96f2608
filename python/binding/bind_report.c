/* The report of either memory, and its last step, as plain Python data. */
#include "binding.h"

typedef unsigned long long count;

#define TABLE(name, items, count) name, (const char *)(items), (count) * sizeof *(items)

/* Each table is the bytes of an array: ebbtide/_trace/trace.py unpacks them. */
static void take_step(const ebb_step_trace *step, void *fields) {
    PyGILState_STATE gil = PyGILState_Ensure();
    const ebb_trace *trace = &step->trace;
    const ebb_plan_options *options = &step->options;
    *(PyObject **)fields = Py_BuildValue(
        "{sKsKsisy#sy#sy#sy#sy#}", "budget_bytes", (count)options->tiers[0].capacity_bytes,
        "margin_bytes", (count)options->margin_bytes, "strategy", (int)options->strategy,

        TABLE("tiers", options->tiers, options->tier_count),
        TABLE("points", trace->points, trace->point_count),
        TABLE("pieces", trace->pieces, trace->piece_count),
        TABLE("uses", trace->uses, trace->use_count),
        TABLE("samples", step->samples, trace->point_count));
    PyGILState_Release(gil);
}

static PyObject *last_step(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *fields = NULL;
    EBB_PARSE_WITH_CALLER("")
    return EBB_CALL(ebb_sched_last_step(caller.sched, take_step, (void *)&fields)) ? fields : NULL;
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
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(ebb_sched_report(caller.sched, &got));
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsKsKsKsKsKsKsKsKsKsdsdsdsNsNsNs(NNNN)sdsdsKsN}", FIELD(got, budget_bytes),
        FIELD(got, peak_bytes), FIELD(got, peak_reserved_bytes), FIELD(got, margin_bytes),
        FIELD(got, needed_bytes), FIELD(got, pinned_bytes),
        NUMBER("peak_pinned_bytes", got.pinned_peak_bytes),
        NUMBER("peak_pageable_bytes", got.pageable_peak_bytes), FIELD(got, swap_bytes),
        FIELD(got, steps), FIELD(got, missed_bytes), FIELD(got, overshoots),
        FIELD(got, recomputed_bytes), FIELD(got, resting_steps), FIELD(got, state_mode),
        FIELD(got, favoured_mode), "stall_seconds", (double)got.stall_ns / 1e9,
        "to_host_bytes_per_second", got.to_host_bytes_per_s, "to_device_bytes_per_second",
        got.to_device_bytes_per_s, "planned", PyBool_FromLong(got.planned), "swap_in_memory",
        PyBool_FromLong(got.swap_in_memory), "knows_the_disk",
        PyBool_FromLong(got.disk_read_bytes_per_s > 0), "roles",
        role_fields(got.roles[EBB_ROLE_ACTIVATION]), role_fields(got.roles[EBB_ROLE_PARAMETER]),
        role_fields(got.roles[EBB_ROLE_GRADIENT]), role_fields(got.roles[EBB_ROLE_OPTIMIZER]),
        "last_step_seconds", (double)got.last_step.time_ns / 1e9, "last_step_stall_seconds",
        (double)got.last_step_stall_ns / 1e9,
        NUMBER("last_step_written_bytes", got.last_step.written_bytes), "took_the_norm",
        PyBool_FromLong(got.took_the_norm));
}

/* The total, the bytes in no block, their growth, those of each kind, and the largest culprits. */
static PyObject *blame(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_report got;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(ebb_sched_report(caller.sched, &got));
    const size_t *kinds = got.blame.kind_bytes;
    PyObject *largest = PyList_New(0);
    for (size_t i = 0; largest && i < EBB_MOST_CULPRITS; i++) {
        ebb_culprit culprit = got.blame.largest[i];
        PyObject *item =
            Py_BuildValue("iKK", culprit.kind, (count)culprit.key, (count)culprit.size_bytes);
        if (!item || PyList_Append(largest, item) != 0) {
            Py_CLEAR(largest);
        }
        Py_XDECREF(item);
    }
    return Py_BuildValue("KKK(KKKKK)N", (count)got.blame.total_bytes, (count)got.blame.other_bytes,
                         (count)got.blame.grown_bytes, (count)kinds[0], (count)kinds[1],
                         (count)kinds[2], (count)kinds[3], (count)kinds[4], largest);
}

static PyObject *room_bytes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(size_bytes = ebb_sched_room_bytes(caller.sched));
    return PyLong_FromSize_t(size_bytes);
}

PyMethodDef ebb_py_report_methods[] = {EBB_METHOD(last_step),
                                       EBB_METHOD(report),
                                       EBB_METHOD(blame),
                                       EBB_METHOD(room_bytes),
                                       {NULL, NULL, 0, NULL}};
