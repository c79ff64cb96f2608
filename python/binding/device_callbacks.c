/* The device runtime's callbacks. Each takes the GIL, and may run inside a finalizer. */
#include <stdarg.h>

#include "base/error.h"
#include "device_objects.h"

typedef struct exception {
    PyObject *type, *value, *traceback;
} exception;

/* What a callback raised, until the call into the runtime returns. */
static _Thread_local exception raised;

static void forget_raised(void) {
    Py_CLEAR(raised.type);
    Py_CLEAR(raised.value);
    Py_CLEAR(raised.traceback);
}

bool ebb_py_tier_succeeded(ebb_status status) {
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
 * tuple of four numbers at most, which go there. */
static ebb_status call(void *allocator, const char *name, unsigned long long results[4],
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
    bool worked = result && (!results || PyArg_ParseTuple(result, "|KKKK", &results[0], &results[1],
                                                          &results[2], &results[3]));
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
    unsigned long long results[4] = {0};
    EBB_TRY(
        call(context, "obtain", results, "(OK)", or_none(owner), (unsigned long long)size_bytes));
    *address = results[0];
    return *address ? EBB_OK
                    : ebb_fail(EBB_NO_MEMORY,
                               "the device has no %zu bytes free: lower device_memory, to leave "
                               "room for the CUDA context and for other processes",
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

static ebb_status usage(void *context, ebb_tier_usage *found) {
    unsigned long long results[4] = {0};
    EBB_TRY(call(context, "usage", results, "()"));
    *found = (ebb_tier_usage){results[0], results[1], results[2], results[3]};
    return EBB_OK;
}

static ebb_status reserve(void *context, size_t size_bytes, size_t limit_bytes) {
    unsigned long long results[4] = {0};
    EBB_TRY(call(context, "reserve", results, "(KK)", (unsigned long long)size_bytes,
                 (unsigned long long)limit_bytes));
    return results[0] ? EBB_OK : ebb_out_of_memory("the allocator's cache");
}

#define ADDRESS(array)                                                                       \
    (unsigned long long)(slice->arrays[array].base                                           \
                             ? slice->arrays[array].base + slice->arrays[array].offset_bytes \
                             : 0)

static ebb_status update(void *context, const ebb_tier_slice *slice, ebb_device_stream stream) {
    (void)stream; /* it is PyTorch's current one */
    const ebb_adamw_options *options = &slice->options;
    return call(context, "update", NULL, "((ddddddKK)iiK(KKKKKK))", options->lr, options->beta1,
                options->beta2, options->eps, options->weight_decay, options->gradient_scale,
                (unsigned long long)options->step, (unsigned long long)options->maximize,
                (int)slice->dtype, (int)slice->gradient_dtype, (unsigned long long)slice->count,
                ADDRESS(EBB_ARRAY_PARAMETER), ADDRESS(EBB_ARRAY_GRADIENT),
                ADDRESS(EBB_ARRAY_EXP_AVG), ADDRESS(EBB_ARRAY_EXP_AVG_SQ),
                ADDRESS(EBB_ARRAY_MAX_EXP_AVG_SQ), ADDRESS(EBB_ARRAY_MASTER));
}

static ebb_status sum_squares(void *context, void *owner, ebb_device_stream stream) {
    (void)stream;
    return call(context, "sum_squares", NULL, "(O)", owner);
}

ebb_tier_callbacks ebb_py_callbacks(PyObject *allocator) {
    return (ebb_tier_callbacks){.context = allocator,
                                .obtain = obtain,
                                .arrive = arrive,
                                .give_back = give_back,
                                .disown = disown,
                                .usage = usage,
                                .reserve = reserve,
                                .update = update,
                                .sum_squares = sum_squares};
}
