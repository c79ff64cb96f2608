/* ebbtide._native: gathers the functions of the other files, and turns statuses into exceptions. */
#include "binding.h"

#define TABLE(name) extern PyMethodDef name[];
#include "tables.inc"
#undef TABLE

static const char *exception_name(ebb_status status) {
    switch (status) {
    case EBB_IO:
    case EBB_DISK_FULL:
    case EBB_CORRUPT:
        return "StorageError";
    case EBB_OVER_BUDGET:
        return "BudgetError";
    default:
        return "Error";
    }
}

PyObject *ebb_py_raise(ebb_status status) {
    if (PyErr_Occurred()) {
        return NULL;
    }
    /* Paths in the message need not be UTF-8. */
    PyObject *message = PyUnicode_DecodeFSDefault(ebb_last_error());
    PyObject *errors = message ? PyImport_ImportModule("ebbtide._base.errors") : NULL;
    PyObject *type = errors ? PyObject_GetAttrString(errors, exception_name(status)) : NULL;
    if (type) {
        PyErr_SetObject(status == EBB_INVALID ? PyExc_ValueError : type, message);
    }
    Py_XDECREF(type);
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return NULL;
}

int ebb_py_address(PyObject *number, void *address) {
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

int ebb_py_size(PyObject *number, void *size) {
    *(size_t *)size = PyLong_AsSize_t(number);
    return !PyErr_Occurred();
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ebbtide._native",
                                     .m_size = -1};
    PyMethodDef *tables[] = {
#define TABLE(name) name,
#include "tables.inc"
        NULL};
    PyObject *module = PyModule_Create(&definition);
    for (PyMethodDef **table = tables; module && *table; table++) {
        if (PyModule_AddFunctions(module, *table) != 0) {
            Py_CLEAR(module);
        }
    }
    return module;
}
