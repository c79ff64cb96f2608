/* The optimizer's update and the gradient norm. Both work with no session too. */
#include "memory_object.h"

#define UPDATE_CAPSULE "ebbtide.update"

static PyObject *sum_squares(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_range range;
    ebb_dtype dtype = EBB_F32;
    if (!PyArg_ParseTuple(arguments, "O&i", ebb_py_range, &range, &dtype)) {
        return NULL;
    }
    double sum = 0;
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status = ebb_runtime_sum_squares(ebb_process_runtime(), range, dtype, &sum));
    return status == EBB_OK ? PyFloat_FromDouble(sum) : ebb_py_raise(status);
}

static void drop_update(PyObject *capsule) {
    ebb_runtime_drop_update(ebb_process_runtime(), PyCapsule_GetPointer(capsule, UPDATE_CAPSULE));
}

static PyObject *expect_update(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_update_task task = {.options = {.struct_size = sizeof task.options, .round_gradient = 1}};
    ebb_adamw_options *options = &task.options;
    ebb_range *arrays = task.arrays;
    if (!PyArg_ParseTuple(arguments, "K(ddddddKK)iiO&(O&O&O&O&O&O&)", &task.key, &options->lr,
                          &options->beta1, &options->beta2, &options->eps, &options->weight_decay,
                          &options->gradient_scale, &options->step, &options->maximize, &task.dtype,
                          &task.gradient_dtype, ebb_py_size, &task.count, ebb_py_range, &arrays[0],
                          ebb_py_range, &arrays[1], ebb_py_range, &arrays[2], ebb_py_range,
                          &arrays[3], ebb_py_range, &arrays[4], ebb_py_range, &arrays[5])) {
        return NULL;
    }
    ebb_update *update = NULL;
    ebb_status status = ebb_runtime_expect_update(ebb_process_runtime(), &task, &update);
    if (status != EBB_OK) {
        return ebb_py_raise(status);
    }
    PyObject *capsule = PyCapsule_New(update, UPDATE_CAPSULE, drop_update);
    if (!capsule) {
        ebb_runtime_drop_update(ebb_process_runtime(), update);
    }
    return capsule;
}

static PyObject *run_update(PyObject *module, PyObject *capsule) {
    (void)module;
    ebb_update *update = PyCapsule_GetPointer(capsule, UPDATE_CAPSULE);
    if (!update) {
        return NULL;
    }
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status = ebb_runtime_run_update(ebb_process_runtime(), update));
    return ebb_py_none_or_raise(status);
}

PyMethodDef ebb_py_update_methods[] = {{"sum_squares", sum_squares, METH_VARARGS, NULL},
                                       {"expect_update", expect_update, METH_VARARGS, NULL},
                                       {"run_update", run_update, METH_O, NULL},
                                       {NULL, NULL, 0, NULL}};
