/* What the files of the CPython module share. Addresses cross the boundary as integers. */
#ifndef EBB_BINDING_H
#define EBB_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/interrupt.h"
#include "memory/device/device.h"
#include "memory/ram/hook.h"

/* Raises the Python exception for a failure, with ebb_last_error() as its text, unless a signal
 * handler has raised one already. Returns NULL. */
PyObject *ebb_py_raise(ebb_status status);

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

/* The first argument of most functions: None for RAM, or for a device a tuple of its object, the
 * current stream, and a function that raises if a long call is to stop. */
typedef struct ebb_py_caller {
    ebb_sched *sched;
    ebb_device *device; /* this and the next four are NULL for RAM */
    PyObject *object;
    PyObject *allocator;
    PyObject *poll;
    void *stream;

    PyThreadState *thread; /* while the call runs */
    ebb_watch outer;
} ebb_py_caller;

/* Converters for "O&". A range is a tuple of a storage, an offset and a size, and a storage is an
 * address or a block's handle. The last takes any handle, or None for NULL. */
int ebb_py_parse_caller(PyObject *object, void *caller);
int ebb_py_range(PyObject *tuple, void *range);
int ebb_py_pointer(PyObject *handle, void *pointer);

/* Converter from a tuple of folders, engine, block size, depth and threads. The caller gives the
 * options' `folders` to PyMem_Free(), whatever the outcome. */
int ebb_py_disk(PyObject *tuple, void *options);

/* Both declare `caller`, and parse the arguments. With the second, the first argument is a caller.
 */
#define EBB_PARSE(...)                               \
    ebb_py_caller caller = {0};                      \
    if (!PyArg_ParseTuple(arguments, __VA_ARGS__)) { \
        return NULL;                                 \
    }
#define EBB_PARSE_WITH_CALLER(format, ...) \
    EBB_PARSE("O&" format, ebb_py_parse_caller, &caller, ##__VA_ARGS__)

/* Makes a call without the GIL, which Ctrl-C can stop. False if it raised. */
#define EBB_CALL(call) (ebb_py_before_call(&caller), ebb_py_after_call(&caller, (call)))
#define EBB_NONE_AFTER(call) (EBB_CALL(call) ? Py_NewRef(Py_None) : NULL)

void ebb_py_before_call(ebb_py_caller *caller);
bool ebb_py_after_call(ebb_py_caller *caller, ebb_status status);

/* handles.c */

/* A handle of RAM's own block, which is given back with ebb_ram_free(). */
#define EBB_FREE_BLOCK ((ebb_notice_kind)0)

/* An object that gives the notice `farewell` about `pointer` when it dies, or None for NULL. As a
 * buffer it shows `bytes`, whose storage is an address. */
PyObject *ebb_py_handle(const ebb_py_caller *caller, ebb_notice_kind farewell, void *pointer,
                        ebb_range bytes);

/* Takes over a device and its driver, even on failure. They go when the object and all handles have
 * gone. */
PyObject *ebb_py_device(ebb_device *device, ebb_driver *driver, PyObject *allocator);

/* From now on the devices that exist are left alone: for a forked child, and for the exit. */
PyObject *ebb_py_abandon_devices(PyObject *module, PyObject *arguments);

/* callbacks.c */

/* Callbacks that call the methods of the same names on `allocator`. An owner is a Python object,
 * of which the device keeps a reference until disown(). */
ebb_device_callbacks ebb_py_callbacks(PyObject *allocator, bool queues_on_host);

/* For an ebb_adamw_task, whose launcher is the allocator. */
ebb_status ebb_py_launch_adamw(const ebb_slice *batch);

#endif
