/* What there is to know of CUDA devices without a session. */
#include "binding.h"

#include "base/error.h"
#include "driver/link.h"

enum {
    MOST_DEVICES = 64
};

static PyObject *cuda_devices(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *library = NULL;
    if (!PyArg_ParseTuple(arguments, "z", &library)) {
        return NULL;
    }
    ebb_device_facts facts[MOST_DEVICES];
    int count = 0;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_cuda_list(library, facts, MOST_DEVICES, &count));
    PyObject *devices = status == EBB_OK ? PyList_New(0) : ebb_py_raise(status);
    for (int i = 0; devices && i < count && i < MOST_DEVICES; i++) {
        PyObject *one =
            Py_BuildValue("sKi", facts[i].name, (unsigned long long)facts[i].memory_bytes,
                          facts[i].driver_version);
        if (!one || PyList_Append(devices, one) != 0) {
            Py_CLEAR(devices);
        }
        Py_XDECREF(one);
    }
    return devices;
}

static ebb_status open_and_measure(const char *library, int ordinal, size_t size_bytes,
                                   ebb_link_rates *rates) {
    ebb_driver *driver = NULL;
    ebb_error first = {0};
    EBB_TRY(ebb_cuda_open(library, ordinal, &driver));
    ebb_error_keep(&first, ebb_device_measure_link(driver, size_bytes, rates));
    ebb_error_keep(&first, driver->table->close(driver));
    return ebb_error_raise(&first);
}

static PyObject *measure_link(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *library = NULL;
    int ordinal = 0;
    size_t size_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "ziO&", &library, &ordinal, ebb_py_size, &size_bytes)) {
        return NULL;
    }
    ebb_link_rates rates = {0};
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = open_and_measure(library, ordinal, size_bytes, &rates));
    if (status != EBB_OK) {
        return ebb_py_raise(status);
    }
    return Py_BuildValue("dd", rates.to_host_bytes_per_s, rates.to_device_bytes_per_s);
}

PyMethodDef ebb_py_driver_methods[] = {
    EBB_METHOD(cuda_devices), EBB_METHOD(measure_link), {NULL, NULL, 0, NULL}};
