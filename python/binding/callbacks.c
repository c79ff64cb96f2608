/* Where a call into the library calls back: signal handlers, and a device's callbacks. Each takes
 * the GIL, and a callback may run inside a finalizer. */
#include <stdarg.h>

#include "base/error.h"
#include "binding.h"
#include "tasks/adamw.h"

typedef struct exception {
    PyObject *type, *value, *traceback;
} exception;

/* What a callback raised, until the call into the library returns. */
static _Thread_local exception raised;

static void forget_raised(void) {
    Py_CLEAR(raised.type);
    Py_CLEAR(raised.value);
    Py_CLEAR(raised.traceback);
}

/* Of the call under way on this thread. */
static _Thread_local PyObject *poll;

static bool a_handler_raises(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raises = PyErr_CheckSignals() != 0;
    if (!raises && poll) {
        PyObject *result = PyObject_CallNoArgs(poll);
        raises = !result;
        Py_XDECREF(result);
    }
    PyGILState_Release(gil);
    return raises;
}

static void exchange_poll(ebb_py_caller *caller) {
    PyObject *other = poll;
    poll = caller->poll;
    caller->poll = other;
}

void ebb_py_before_call(ebb_py_caller *caller) {
    const uint64_t interval_ns = 100000000;
    exchange_poll(caller);
    caller->outer = ebb_watch_exchange(
        (ebb_watch){.should_stop = a_handler_raises, .interval_ns = interval_ns});
    caller->thread = PyEval_SaveThread();
}

/* Raises what a callback raised, if that caused the failure. */
bool ebb_py_after_call(ebb_py_caller *caller, ebb_status status) {
    PyEval_RestoreThread(caller->thread);
    (void)ebb_watch_exchange(caller->outer);
    exchange_poll(caller);
    if (status == EBB_INVALID && raised.type) {
        PyErr_Restore(raised.type, raised.value, raised.traceback);
        raised = (exception){0};
    } else if (status != EBB_OK) {
        ebb_py_raise(status);
    }
    forget_raised();
    return status == EBB_OK;
}

/* Calls a method with the tuple that `format` builds. If `results` is given, the method returns a
 * tuple of five numbers at most, which go there. */
static ebb_status call(void *allocator, const char *name, unsigned long long results[5],
                       const char *format, ...) {
    PyGILState_STATE gil = PyGILState_Ensure();
    exception outer;
    PyErr_Fetch(&outer.type, &outer.value, &outer.traceback);

    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *method = arguments ? PyObject_GetAttrString(allocator, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    bool worked =
        result && (!results || PyArg_ParseTuple(result, "|KKKKK", &results[0], &results[1],
                                                &results[2], &results[3], &results[4]));
    if (!worked) {
        exception latest;
        PyErr_Fetch(&latest.type, &latest.value, &latest.traceback);
        forget_raised();
        raised = latest;
    }
    Py_XDECREF(result);
    Py_XDECREF(method);
    Py_XDECREF(arguments);

    PyErr_Restore(outer.type, outer.value, outer.traceback);
    PyGILState_Release(gil);
    return worked ? EBB_OK : ebb_fail(EBB_INVALID, "an exception in the device's %s()", name);
}

static PyObject *or_none(void *owner) {
    return owner ? owner : Py_None;
}

static ebb_status obtain(void *context, void *owner, size_t size_bytes,
                         ebb_device_address *address) {
    unsigned long long results[5] = {0};
    EBB_TRY(
        call(context, "obtain", results, "(OK)", or_none(owner), (unsigned long long)size_bytes));
    *address = results[0];
    return *address ? EBB_OK
                    : ebb_fail(EBB_NO_MEMORY,
                               "the device has no %zu bytes free: lower device_memory, to leave "
                               "room for the driver's context and for other processes",
                               size_bytes);
}

static ebb_status arrive(void *context, void *owner, ebb_device_address address) {
    return call(context, "arrive", NULL, "(OK)", owner, (unsigned long long)address);
}

static ebb_status give_back(void *context, void *owner, ebb_device_address address) {
    return call(context, "give_back", NULL, "(OK)", or_none(owner), (unsigned long long)address);
}

static void disown(void *context, void *owner) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF((PyObject *)owner);
    PyGILState_Release(gil);
}

static ebb_status usage(void *context, ebb_device_usage *found) {
    unsigned long long results[5] = {0};
    EBB_TRY(call(context, "usage", results, "()"));
    *found = (ebb_device_usage){results[0], results[1], results[2], results[3], results[4]};
    return EBB_OK;
}

static ebb_status reserve(void *context, size_t size_bytes, size_t limit_bytes) {
    unsigned long long results[5] = {0};
    EBB_TRY(call(context, "reserve", results, "(KK)", (unsigned long long)size_bytes,
                 (unsigned long long)limit_bytes));
    return results[0] ? EBB_OK : ebb_out_of_memory("the allocator's cache");
}

static PyObject *describe_slice(const ebb_slice *slice) {
    const ebb_adamw_task *task = slice->context;
    const ebb_adamw_options *options = &task->options;
    void *const *at = slice->at;
    return Py_BuildValue("((ddddddKK)iik(kkkkkkkk))", options->lr, options->beta1, options->beta2,
                         options->eps, options->weight_decay, options->gradient_scale,
                         (unsigned long long)options->step, (unsigned long long)options->maximize,
                         (int)task->dtype, (int)task->gradient_dtype, slice->count,
                         (uintptr_t)at[0], (uintptr_t)at[1], (uintptr_t)at[2], (uintptr_t)at[3],
                         (uintptr_t)at[4], (uintptr_t)at[5], (uintptr_t)at[6], (uintptr_t)at[7]);
}

/* A converter for Py_BuildValue(). */
static PyObject *describe_batch(void *batch) {
    PyObject *list = PyList_New(0);
    for (const ebb_slice *slice = batch; list && slice; slice = slice->next) {
        PyObject *item = describe_slice(slice);
        if (!item || PyList_Append(list, item) != 0) {
            Py_CLEAR(list);
        }
        Py_XDECREF(item);
    }
    return list;
}

ebb_status ebb_py_launch_adamw(const ebb_slice *batch) {
    const ebb_adamw_task *task = batch->context;
    return call(task->launcher, "update", NULL, "(O&)", describe_batch, batch);
}

static ebb_status sum_squares(void *context, void *owner, ebb_device_stream stream) {
    (void)stream;
    return call(context, "sum_squares", NULL, "(O)", owner);
}

static ebb_status submit(void *context) {
    return call(context, "submit", NULL, "()");
}

ebb_device_callbacks ebb_py_callbacks(PyObject *allocator, bool queues_on_host) {
    return (ebb_device_callbacks){.context = allocator,
                                  .obtain = obtain,
                                  .arrive = arrive,
                                  .give_back = give_back,
                                  .disown = disown,
                                  .usage = usage,
                                  .reserve = reserve,
                                  .sum_squares = sum_squares,
                                  .submit = queues_on_host ? submit : NULL};
}
