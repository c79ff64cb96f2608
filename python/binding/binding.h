/* What the files of the CPython module share. Addresses cross the boundary as integers. */
#ifndef EBB_BINDING_H
#define EBB_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/interrupt.h"
#include "ebbtide/status.h"

/* Raises the Python exception for a failure, with ebb_last_error() as its text, unless a signal
 * handler has raised one already. Returns NULL. */
PyObject *ebb_py_raise(ebb_status status);

/* None for EBB_OK, else ebb_py_raise(). */
PyObject *ebb_py_none_or_raise(ebb_status status);

/* Converters for the "O&" format: to a `void *`, and to a `size_t`. */
int ebb_py_address(PyObject *number, void *address);
int ebb_py_size(PyObject *number, void *size);

#define EBB_METHOD(name) \
    { #name, name, METH_VARARGS, NULL }

/* Runs a statement with the GIL released. */
#define EBB_WITHOUT_GIL(statement)                   \
    do {                                             \
        PyThreadState *thread = PyEval_SaveThread(); \
        statement;                                   \
        PyEval_RestoreThread(thread);                \
    } while (0)

#endif
