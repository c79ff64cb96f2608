/* Opening, closing and describing the device runtime. */
#include "base/error.h"
#include "device_objects.h"
#include "memory/ram/hook.h"

static ebb_status open_both(const char *library, int ordinal, ebb_tier_options *options,
                            ebb_tier_runtime **runtime) {
    ebb_error first = {0};
    EBB_TRY(ebb_cuda_open(library, ordinal, &options->device));
    ebb_error_keep(&first, ebb_tier_open(options, runtime));
    if (first.status != EBB_OK) {
        (void)options->device->table->close(options->device);
    }
    return ebb_error_raise(&first);
}

static PyObject *tier_open(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_tier_options options = {.host = ebb_process_runtime(),
                                .disk.struct_size = sizeof options.disk};
    ebb_queue_options *disk = &options.disk;
    const char *library = NULL;
    int ordinal = 0;
    PyObject *allocator = NULL;
    PyObject *paths = NULL;
    if (!PyArg_ParseTuple(arguments, "ziOO&O&O&O&O&(O!iO&II)", &library, &ordinal, &allocator,
                          ebb_py_size, &options.device_bytes, ebb_py_size, &options.margin_bytes,
                          ebb_py_size, &options.page_bytes, ebb_py_size, &options.pinned_bytes,
                          ebb_py_size, &options.segment_bytes, &PyTuple_Type, &paths, &disk->engine,
                          ebb_py_size, &disk->block_bytes, &disk->depth, &disk->threads)) {
        return NULL;
    }
    options.callbacks = ebb_py_callbacks(allocator);
    disk->folder_count = (size_t)PyTuple_Size(paths);
    const char **folders = (const char **)PyMem_Calloc(disk->folder_count + 1, sizeof *folders);
    if (!folders) {
        return PyErr_NoMemory();
    }
    for (size_t i = 0; i < disk->folder_count && !PyErr_Occurred(); i++) {
        folders[i] = PyBytes_AsString(PyTuple_GetItem(paths, (Py_ssize_t)i));
    }
    disk->folders = folders;
    PyObject *result = NULL;
    if (!PyErr_Occurred()) {
        ebb_tier_runtime *runtime = NULL;
        ebb_status status = EBB_OK;
        EBB_WITHOUT_GIL(status = open_both(library, ordinal, &options, &runtime));
        result =
            ebb_py_tier_succeeded(status) ? ebb_py_tier(runtime, options.device, allocator) : NULL;
    }
    PyMem_Free((void *)folders);
    return result;
}

static PyObject *tier_close(PyObject *module, PyObject *tuple) {
    (void)module;
    ebb_py_caller caller;
    if (!ebb_py_tier_caller(tuple, &caller)) {
        return NULL;
    }
    EBB_RETURN_NONE_AFTER(ebb_tier_close(caller.runtime, caller.stream));
}

static PyObject *tier_is_paging(PyObject *module, PyObject *tuple) {
    (void)module;
    ebb_py_caller caller;
    if (!ebb_py_tier_caller(tuple, &caller)) {
        return NULL;
    }
    bool is_paging = false;
    EBB_WITHOUT_GIL(is_paging = ebb_tier_is_paging(caller.runtime));
    return PyBool_FromLong(is_paging);
}

static PyObject *tier_abandon(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ebb_py_abandon_tiers();
    Py_RETURN_NONE;
}

static PyObject *tier_set_policy(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_py_caller caller;
    ebb_tier_policy policy;
    if (!PyArg_ParseTuple(arguments, "O&iO&O&O&", ebb_py_tier_caller, &caller, &policy.state_mode,
                          ebb_py_size, &policy.optimizer_offload_bytes, ebb_py_size,
                          &policy.prefetch_layers, ebb_py_size, &policy.smallest_bytes)) {
        return NULL;
    }
    EBB_RETURN_NONE_AFTER(ebb_tier_set_policy(caller.runtime, policy));
}

#define NUMBER(name, value) name, (unsigned long long)(value)
#define FIELD(from, name) NUMBER(#name, (from).name)

static PyObject *role_fields(ebb_tier_role_report role) {
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsKsKsKsK}", NUMBER("device_bytes", role.bytes[EBB_ON_DEVICE]),
        NUMBER("peak_device_bytes", role.peak_bytes[EBB_ON_DEVICE]),
        NUMBER("pinned_bytes", role.bytes[EBB_IN_RAM]),
        NUMBER("peak_pinned_bytes", role.peak_bytes[EBB_IN_RAM]),
        NUMBER("disk_bytes", role.bytes[EBB_ON_DISK]),
        NUMBER("peak_disk_bytes", role.peak_bytes[EBB_ON_DISK]), FIELD(role, to_host_bytes),
        FIELD(role, to_device_bytes), FIELD(role, mapped_bytes), FIELD(role, written_bytes),
        FIELD(role, read_bytes));
}

static PyObject *tier_report(PyObject *module, PyObject *tuple) {
    (void)module;
    ebb_py_caller caller;
    if (!ebb_py_tier_caller(tuple, &caller)) {
        return NULL;
    }
    ebb_tier_report got;
    EBB_WITHOUT_GIL(ebb_tier_describe(caller.runtime, &got));
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsKsKsKsKsKsdsdsdsN}(NNNN)(ii)", FIELD(got, budget_bytes),
        FIELD(got, peak_bytes), FIELD(got, peak_reserved_bytes), FIELD(got, margin_bytes),
        FIELD(got, needed_bytes), FIELD(got, pinned_bytes),
        NUMBER("peak_pinned_bytes", got.pinned_peak_bytes),
        NUMBER("peak_pageable_bytes", got.pageable_peak_bytes), FIELD(got, swap_bytes),
        FIELD(got, steps), FIELD(got, missed_bytes), FIELD(got, overshoots), "stall_seconds",
        (double)got.stall_ns / 1e9, "to_host_bytes_per_second", got.to_host_bytes_per_s,
        "to_device_bytes_per_second", got.to_device_bytes_per_s, "planned",
        PyBool_FromLong(got.planned), role_fields(got.roles[EBB_ROLE_ACTIVATION]),
        role_fields(got.roles[EBB_ROLE_PARAMETER]), role_fields(got.roles[EBB_ROLE_GRADIENT]),
        role_fields(got.roles[EBB_ROLE_OPTIMIZER]), (int)got.state_mode, (int)got.favoured_mode);
}

PyMethodDef ebb_py_device_session_methods[] = {
    {"tier_open", tier_open, METH_VARARGS, NULL},
    {"tier_close", tier_close, METH_O, NULL},
    {"tier_is_paging", tier_is_paging, METH_O, NULL},
    {"tier_abandon", tier_abandon, METH_NOARGS, NULL},
    {"tier_set_policy", tier_set_policy, METH_VARARGS, NULL},
    {"tier_report", tier_report, METH_O, NULL},
    {NULL, NULL, 0, NULL}};
