/* The events of a step, and the memory that they are about. */
#include "memory_object.h"

#define SAVED_CAPSULE "ebbtide.saved"

static PyObject *declare(PyObject *module, PyObject *arguments) {
    (void)module;
    void *storage = NULL;
    ebb_identity identity;
    if (!PyArg_ParseTuple(arguments, "O&iK", ebb_py_address, &storage, &identity.role,
                          &identity.key)) {
        return NULL;
    }
    return PyBool_FromLong(ebb_runtime_declare(ebb_process_runtime(), storage, identity));
}

static PyObject *make(PyObject *module, PyObject *arguments) {
    (void)module;
    size_t size_bytes = 0;
    void *source = NULL;
    ebb_identity identity = {.role = EBB_ROLE_COUNT};
    if (!PyArg_ParseTuple(arguments, "O&O&|iK", ebb_py_size, &size_bytes, ebb_py_address, &source,
                          &identity.role, &identity.key)) {
        return NULL;
    }
    void *storage = NULL;
    ebb_status status = EBB_OK;
    const ebb_identity *known = identity.role == EBB_ROLE_COUNT ? NULL : &identity;
    EBB_INTERRUPTIBLY(
        status = ebb_runtime_make(ebb_process_runtime(), size_bytes, source, known, &storage));
    return status == EBB_OK ? ebb_py_memory(NULL, storage, size_bytes) : ebb_py_raise(status);
}

static PyObject *vacate(PyObject *module, PyObject *arguments) {
    (void)module;
    size_t size_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "|O&", ebb_py_size, &size_bytes)) {
        return NULL;
    }
    ebb_runtime *runtime = ebb_process_runtime();
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status = size_bytes ? ebb_runtime_vacate_bytes(runtime, size_bytes)
                                          : ebb_runtime_vacate(runtime));
    return ebb_py_none_or_raise(status);
}

static PyObject *begin(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_activity activity = EBB_IDLE;
    int claim = 0;
    if (!PyArg_ParseTuple(arguments, "i|p", &activity, &claim)) {
        return NULL;
    }
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_runtime_begin(ebb_process_runtime(), activity, claim));
    return ebb_py_none_or_raise(status);
}

static PyObject *end_step(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_runtime_end_step(ebb_process_runtime()));
    return ebb_py_none_or_raise(status);
}

static PyObject *held_memory(ebb_status status, ebb_hold *held, void *address, size_t size_bytes) {
    if (status != EBB_OK) {
        return ebb_py_raise(status);
    }
    return held ? ebb_py_memory(held, address, size_bytes) : Py_NewRef(Py_None);
}

static PyObject *hold(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long key = 0;
    PyObject *list = NULL;
    int write = 0;
    if (!PyArg_ParseTuple(arguments, "KO!p", &key, &PyList_Type, &list, &write)) {
        return NULL;
    }
    size_t count = (size_t)PyList_Size(list);
    ebb_range *ranges = PyMem_Calloc(count + 1, sizeof *ranges);
    if (!ranges) {
        return PyErr_NoMemory();
    }
    size_t parsed = 0;
    while (parsed < count &&
           ebb_py_range(PyList_GetItem(list, (Py_ssize_t)parsed), &ranges[parsed])) {
        parsed++;
    }
    PyObject *result = NULL;
    if (parsed == count) {
        ebb_hold *held = NULL;
        ebb_status status = EBB_OK;
        EBB_INTERRUPTIBLY(
            status = ebb_runtime_hold(ebb_process_runtime(), key, ranges, count, write, &held));
        result = held_memory(status, held, NULL, 0);
    }
    PyMem_Free(ranges);
    return result;
}

static PyObject *is_crowded(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(ebb_runtime_is_crowded(ebb_process_runtime()));
}

static void forget(PyObject *capsule) {
    ebb_runtime_forget(ebb_process_runtime(), PyCapsule_GetPointer(capsule, SAVED_CAPSULE));
}

static PyObject *save(PyObject *module, PyObject *arguments) {
    (void)module;
    ebb_range range;
    int offload = 0;
    size_t layer = 0;
    if (!PyArg_ParseTuple(arguments, "O&pO&", ebb_py_range, &range, &offload, ebb_py_size,
                          &layer)) {
        return NULL;
    }
    ebb_saved *saved = NULL;
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status =
                          ebb_runtime_save(ebb_process_runtime(), range, offload, layer, &saved));
    if (!saved) {
        return ebb_py_none_or_raise(status);
    }
    PyObject *capsule = PyCapsule_New(saved, SAVED_CAPSULE, forget);
    if (!capsule) {
        ebb_runtime_forget(ebb_process_runtime(), saved);
    }
    return capsule;
}

static PyObject *restore(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule = NULL;
    void *storage = NULL;
    size_t size_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "OO&O&", &capsule, ebb_py_address, &storage, ebb_py_size,
                          &size_bytes)) {
        return NULL;
    }
    ebb_saved *saved = PyCapsule_GetPointer(capsule, SAVED_CAPSULE);
    if (!saved) {
        return NULL;
    }
    ebb_hold *held = NULL;
    ebb_status status = EBB_OK;
    EBB_INTERRUPTIBLY(status = ebb_runtime_restore(ebb_process_runtime(), saved, &held));
    return held_memory(status, held, storage, size_bytes);
}

static PyObject *gradient_ready(PyObject *module, PyObject *arguments) {
    (void)module;
    void *storage = NULL;
    unsigned long long key = 0;
    ebb_dtype dtype = EBB_F32;
    size_t count = 0;
    if (!PyArg_ParseTuple(arguments, "O&KiO&", ebb_py_address, &storage, &key, &dtype, ebb_py_size,
                          &count)) {
        return NULL;
    }
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(
        status = ebb_runtime_gradient_ready(ebb_process_runtime(), storage, key, dtype, count));
    return ebb_py_none_or_raise(status);
}

PyMethodDef ebb_py_events_methods[] = {{"declare", declare, METH_VARARGS, NULL},
                                       {"make", make, METH_VARARGS, NULL},
                                       {"vacate", vacate, METH_VARARGS, NULL},
                                       {"begin", begin, METH_VARARGS, NULL},
                                       {"end_step", end_step, METH_NOARGS, NULL},
                                       {"hold", hold, METH_VARARGS, NULL},
                                       {"is_crowded", is_crowded, METH_NOARGS, NULL},
                                       {"save", save, METH_VARARGS, NULL},
                                       {"restore", restore, METH_VARARGS, NULL},
                                       {"gradient_ready", gradient_ready, METH_VARARGS, NULL},
                                       {NULL, NULL, 0, NULL}};
