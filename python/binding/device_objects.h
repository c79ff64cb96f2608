/* The device runtime and its handles as Python objects, and Python's methods as its callbacks. */
#ifndef EBB_BINDING_DEVICE_OBJECTS_H
#define EBB_BINDING_DEVICE_OBJECTS_H

#include "binding.h"
#include "memory/device/tier.h"

/* Callbacks that call the methods of the same names on `allocator`. An owner is a Python object,
 * of which the runtime keeps a reference until disown(). */
ebb_tier_callbacks ebb_py_callbacks(PyObject *allocator);

/* Raises what a callback raised, if that caused the failure, and else as ebb_py_raise(). Call it
 * after every call that may call back. False if it raised. */
bool ebb_py_tier_succeeded(ebb_status status);

/* Ends a function with a call into the runtime, made without the GIL. */
#define EBB_RETURN_NONE_AFTER(call)        \
    ebb_status call_status = EBB_OK;       \
    EBB_WITHOUT_GIL(call_status = (call)); \
    return ebb_py_tier_succeeded(call_status) ? Py_NewRef(Py_None) : NULL

/* Takes over the runtime and its device, even on failure. They go when the object and all handles
 * have gone. */
PyObject *ebb_py_tier(ebb_tier_runtime *runtime, ebb_driver *device, PyObject *allocator);

/* From now on the runtimes that exist are left alone: for a forked child, and for the exit. */
void ebb_py_abandon_tiers(void);

/* The first two arguments of most calls. */
typedef struct ebb_py_caller {
    PyObject *object;
    ebb_tier_runtime *runtime;
    ebb_device_stream stream;
} ebb_py_caller;

/* Converter for "O&": a tuple of the runtime's object and a stream to an ebb_py_caller. */
int ebb_py_tier_caller(PyObject *tuple, void *caller);

typedef enum ebb_py_handle_kind {
    EBB_PY_BLOCK,
    EBB_PY_HOLD,
    EBB_PY_SAVED,
    EBB_PY_UPDATE
} ebb_py_handle_kind;

/* After a call that gave `handle`: an object that gives it up when it dies, None for NULL, or an
 * exception for a failed `status`. */
PyObject *ebb_py_handle(const ebb_py_caller *caller, ebb_status status, ebb_py_handle_kind kind,
                        void *handle);

/* Converters for "O&". None is NULL. */
int ebb_py_block(PyObject *object, void *block);
int ebb_py_saved(PyObject *object, void *saved);
int ebb_py_update(PyObject *object, void *update);

#endif
