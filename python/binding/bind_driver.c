/* What there is to know of devices without a session. */
#include "binding.h"

#include "base/error.h"
#include "driver/link.h"

enum {
    MOST_DEVICES = 64
};

static PyObject *list_devices(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_driver_name name = {0};
    EBB_PARSE("(sz)", &name.back_end, &name.library)
    ebb_device_facts facts[MOST_DEVICES];
    int count = 0;
    PyObject *devices =
        EBB_CALL(ebb_driver_list(name, facts, MOST_DEVICES, &count)) ? PyList_New(0) : NULL;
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

static ebb_status open_and_measure(ebb_driver_name name, int ordinal, size_t size_bytes,
                                   ebb_link_rates *rates) {
    ebb_driver *driver = NULL;
    ebb_error first = {0};
    EBB_TRY(ebb_driver_open(name, ordinal, &driver));
    ebb_error_keep(&first, ebb_device_measure_link(driver, size_bytes, rates));
    ebb_error_keep(&first, driver->table->close(driver));
    return ebb_error_raise(&first);
}

static PyObject *measure_link(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_driver_name name = {0};
    int ordinal = 0;
    size_t size_bytes = 0;
    EBB_PARSE("(sz)iO&", &name.back_end, &name.library, &ordinal, ebb_py_size, &size_bytes)
    ebb_link_rates rates = {0};
    return EBB_CALL(open_and_measure(name, ordinal, size_bytes, &rates))
               ? Py_BuildValue("dd", rates.to_host_bytes_per_s, rates.to_device_bytes_per_s)
               : NULL;
}

PyMethodDef ebb_py_driver_methods[] = {
    EBB_METHOD(list_devices), EBB_METHOD(measure_link), {NULL, NULL, 0, NULL}};
