/* AdamW. Its tasks come many in a call, whose cost would outweigh the update of a small tensor. */
#include "base/error.h"
#include "binding.h"
#include "tasks/adamw.h"

static bool parse_task(PyObject *tuple, const ebb_py_caller *caller, ebb_adamw_task *task) {
    *task = (ebb_adamw_task){.options = {.struct_size = sizeof task->options, .round_gradient = 1},
                             .launch = ebb_py_launch_adamw,
                             .launcher = caller->allocator};
    ebb_adamw_options *options = &task->options;
    PyObject *arrays = NULL;
    bool is_well = PyArg_ParseTuple(
        tuple, "K(ddddddKK)iiO&O&O!", &task->key, &options->lr, &options->beta1, &options->beta2,
        &options->eps, &options->weight_decay, &options->gradient_scale, &options->step,
        &options->maximize, &task->dtype, &task->gradient_dtype, ebb_py_size, &task->count,
        ebb_py_size, &task->scratch_bytes, &PyList_Type, &arrays);
    for (Py_ssize_t i = 0; i < EBB_ARRAY_COUNT && is_well; i++) {
        PyObject *range = PyList_GetItem(arrays, i);
        is_well = range && (range == Py_None || ebb_py_range(range, &task->arrays[i]));
    }
    return is_well;
}

typedef struct announcement {
    ebb_adamw_task task;
    ebb_job *job;
} announcement;

static ebb_status announce_all(ebb_sched *sched, announcement *all, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        EBB_TRY(ebb_adamw_announce(sched, &all[i].task, &all[i].job));
    }
    return EBB_OK;
}

static PyObject *announce_adamw(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list = NULL;
    EBB_PARSE_WITH_CALLER("O!", &PyList_Type, &list)
    Py_ssize_t count = PyList_Size(list);
    announcement *all = PyMem_Calloc((size_t)count + 1, sizeof *all);
    if (!all) {
        return PyErr_NoMemory();
    }
    bool is_well = true;
    for (Py_ssize_t i = 0; i < count && is_well; i++) {
        is_well = parse_task(PyList_GetItem(list, i), &caller, &all[i].task);
    }
    is_well = is_well && EBB_CALL(announce_all(caller.sched, all, count));
    PyObject *handles = is_well ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!handles) {
            ebb_sched_notify(caller.sched, EBB_DROP_JOB, all[i].job);
            continue;
        }
        PyObject *handle = ebb_py_handle(&caller, EBB_DROP_JOB, all[i].job, (ebb_range){0});
        if (!handle || PyTuple_SetItem(handles, i, handle) != 0) {
            Py_CLEAR(handles);
        }
    }
    PyMem_Free(all);
    return handles;
}

/* A tuple, so that the jobs stay alive whatever a signal handler does. */
static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *handles = NULL;
    EBB_PARSE_WITH_CALLER("O!", &PyTuple_Type, &handles)
    size_t count = (size_t)PyTuple_Size(handles);
    ebb_job **jobs = (ebb_job **)PyMem_Calloc(count + 1, sizeof(ebb_job *));
    if (!jobs) {
        return PyErr_NoMemory();
    }
    bool is_well = true;
    for (size_t i = 0; i < count && is_well; i++) {
        is_well = ebb_py_pointer(PyTuple_GetItem(handles, (Py_ssize_t)i), (void *)&jobs[i]);
    }
    is_well = is_well && EBB_CALL(ebb_sched_run_all(caller.sched, caller.stream, jobs, count));
    PyMem_Free((void *)jobs);
    return is_well ? Py_NewRef(Py_None) : NULL;
}

static PyObject *device_updates_on_host(PyObject *Py_UNUSED(module), PyObject *arguments) {
    bool on_host = false;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(on_host = ebb_device_runs_tasks_on_host(caller.device));
    return PyBool_FromLong(on_host);
}

static PyObject *convert_state(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_adamw_arrays arrays = {.struct_size = sizeof arrays, .dtype = EBB_BF16};
    int packs = 0;
    EBB_PARSE("pO&(O&O&O&O&O&O&O&O&O&)", &packs, ebb_py_size, &arrays.count, ebb_py_address,
              &arrays.parameter, ebb_py_address, &arrays.exp_avg, ebb_py_address,
              &arrays.exp_avg_sq, ebb_py_address, &arrays.master, ebb_py_address,
              &arrays.master_low, ebb_py_address, &arrays.master_ties, ebb_py_address,
              &arrays.exp_avg_codes, ebb_py_address, &arrays.exp_avg_sq_codes, ebb_py_address,
              &arrays.moment_scales)
    return EBB_NONE_AFTER(packs ? ebb_adamw_pack(&arrays) : ebb_adamw_unpack(&arrays));
}

PyMethodDef ebb_py_adamw_methods[] = {EBB_METHOD(convert_state),
                                      EBB_METHOD(announce_adamw),
                                      EBB_METHOD(run),
                                      EBB_METHOD(device_updates_on_host),
                                      {NULL, NULL, 0, NULL}};
