/* What loading a checkpoint needs to get over damaged swap space. */
#include "memory_object.h"

static PyObject *discard(PyObject *Py_UNUSED(module), PyObject *tuple) {
    ebb_range range;
    if (!ebb_py_range(tuple, &range)) {
        return NULL;
    }
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_runtime_discard(ebb_process_runtime(), range));
    return ebb_py_none_or_raise(status);
}

static PyObject *is_damaged(PyObject *Py_UNUSED(module), PyObject *address) {
    void *storage = NULL;
    if (!ebb_py_address(address, &storage)) {
        return NULL;
    }
    return PyBool_FromLong(ebb_runtime_is_damaged(ebb_process_runtime(), storage));
}

PyMethodDef ebb_py_damage_methods[] = {{"discard", discard, METH_O, NULL},
                                       {"is_damaged", is_damaged, METH_O, NULL},
                                       {NULL, NULL, 0, NULL}};
