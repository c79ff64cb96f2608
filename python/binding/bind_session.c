/* The allocator hook, and opening, closing and describing a session. */
#include "record_object.h"

#include "memory/ram/hook.h"
#include "os/capacity.h"

static PyObject *hook_allocator(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *library = NULL;
    if (!PyArg_ParseTuple(arguments, "s", &library)) {
        return NULL;
    }
    return ebb_py_none_or_raise(ebb_hook_allocator(library));
}

static PyObject *hook_scratch(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *library = NULL;
    if (!PyArg_ParseTuple(arguments, "s", &library)) {
        return NULL;
    }
    return ebb_py_none_or_raise(ebb_hook_scratch(library));
}

static PyObject *hook_call_count(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromUnsignedLongLong(ebb_hook_call_count());
}

static PyObject *memory_limit(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromSize_t(ebb_os_capacity("").total_bytes);
}

/* Returns whether a swap folder is in memory. */
static PyObject *open_with(const ebb_session_options *options) {
    ebb_runtime *runtime = ebb_process_runtime();
    if (!runtime) {
        return PyErr_NoMemory();
    }
    ebb_status status = ebb_runtime_open(runtime, options);
    if (status != EBB_OK) {
        return ebb_py_raise(status);
    }
    ebb_report opened;
    ebb_runtime_report(runtime, &opened);
    return PyBool_FromLong(opened.swap_in_memory);
}

static PyObject *open_session(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_session_options options = {.disk.struct_size = sizeof options.disk};
    ebb_queue_options *disk = &options.disk;
    PyObject *paths = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&O!iO&II", ebb_py_size, &options.budget_bytes, ebb_py_size,
                          &options.margin_bytes, &PyTuple_Type, &paths, &disk->engine, ebb_py_size,
                          &disk->block_bytes, &disk->depth, &disk->threads)) {
        return NULL;
    }
    disk->folder_count = (size_t)PyTuple_Size(paths);
    const char **folders = PyMem_Calloc(disk->folder_count + 1, sizeof *folders);
    if (!folders) {
        return PyErr_NoMemory();
    }
    for (size_t i = 0; i < disk->folder_count && !PyErr_Occurred(); i++) {
        folders[i] = PyBytes_AsString(PyTuple_GetItem(paths, (Py_ssize_t)i));
    }
    disk->folders = folders;
    PyObject *result = PyErr_Occurred() ? NULL : open_with(&options);
    PyMem_Free((void *)folders);
    return result;
}

static PyObject *close_session(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status = ebb_runtime_close(ebb_process_runtime()));
    return ebb_py_none_or_raise(status);
}

static PyObject *set_policy(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_policy policy;
    if (!PyArg_ParseTuple(arguments, "O&O&", ebb_py_size, &policy.optimizer_offload_bytes,
                          ebb_py_size, &policy.prefetch_layers)) {
        return NULL;
    }
    ebb_runtime_set_policy(ebb_process_runtime(), policy);
    Py_RETURN_NONE;
}

#define FIELD(from, name) #name, (unsigned long long)(from).name

static PyObject *role_fields(ebb_role_counts counts) {
    return Py_BuildValue("{sKsKsKsKsKsKsK}", FIELD(counts, resident_bytes),
                         FIELD(counts, peak_resident_bytes), "disk_bytes",
                         (unsigned long long)counts.absent_bytes, "peak_disk_bytes",
                         (unsigned long long)counts.peak_absent_bytes, FIELD(counts, total_bytes),
                         FIELD(counts, read_bytes), FIELD(counts, written_bytes));
}

static PyObject *report(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ebb_report got;
    EBB_WITHOUT_GIL(ebb_runtime_report(ebb_process_runtime(), &got));
    return Py_BuildValue(
        "{sKsKsKsKsKsKsKsdsN}(NNNN)", FIELD(got, budget_bytes), FIELD(got, peak_bytes),
        FIELD(got, needed_bytes), FIELD(got, swap_bytes), FIELD(got, steps),
        FIELD(got, missed_bytes), FIELD(got, stray_overshoots), "stall_seconds",
        (double)got.stall_ns / 1e9, "planned", PyBool_FromLong(got.planned),
        role_fields(got.roles[EBB_ROLE_ACTIVATION]), role_fields(got.roles[EBB_ROLE_PARAMETER]),
        role_fields(got.roles[EBB_ROLE_GRADIENT]), role_fields(got.roles[EBB_ROLE_OPTIMIZER]));
}

static void copy_record(const ebb_step_trace *record, void *copy) {
    *(PyObject **)copy = ebb_py_record(record);
}

static PyObject *knows_the_disk(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ebb_report got;
    EBB_WITHOUT_GIL(ebb_runtime_report(ebb_process_runtime(), &got));
    uint64_t read_bytes = 0;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        read_bytes += got.roles[role].read_bytes;
    }
    return PyBool_FromLong(read_bytes >= EBB_MEASURED_AFTER_BYTES);
}

static PyObject *last_step(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *copy = NULL;
    /* The copy is made under the runtime's lock, which a collected tensor would ask for too. */
    int was_collecting = PyGC_Disable();
    ebb_status status = ebb_runtime_last_step(ebb_process_runtime(), copy_record, &copy);
    if (was_collecting) {
        PyGC_Enable();
    }
    return status == EBB_OK ? copy : ebb_py_raise(status);
}

PyMethodDef ebb_py_session_methods[] = {{"hook_allocator", hook_allocator, METH_VARARGS, NULL},
                                        {"hook_scratch", hook_scratch, METH_VARARGS, NULL},
                                        {"hook_call_count", hook_call_count, METH_NOARGS, NULL},
                                        {"memory_limit", memory_limit, METH_NOARGS, NULL},
                                        {"open_session", open_session, METH_VARARGS, NULL},
                                        {"close_session", close_session, METH_NOARGS, NULL},
                                        {"set_policy", set_policy, METH_VARARGS, NULL},
                                        {"report", report, METH_NOARGS, NULL},
                                        {"knows_the_disk", knows_the_disk, METH_NOARGS, NULL},
                                        {"last_step", last_step, METH_NOARGS, NULL},
                                        {NULL, NULL, 0, NULL}};
