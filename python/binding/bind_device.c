/* What only a device has: opening and closing, and its blocks. */
#include "base/error.h"
#include "binding.h"

static ebb_status open_both(ebb_driver_name name, int ordinal, ebb_device_options *options,
                            ebb_device **device) {
    ebb_error first = {0};
    EBB_TRY(ebb_driver_open(name, ordinal, &options->driver));
    ebb_error_keep(&first, ebb_device_open(options, device));
    if (first.status != EBB_OK) {
        (void)options->driver->table->close(options->driver);
    }
    return ebb_error_raise(&first);
}

static PyObject *device_open(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_device_options options = {.host = ebb_process_ram()};
    ebb_driver_name name = {0};
    int ordinal = 0;
    PyObject *allocator = NULL;
    int queues_on_host = 0;
    bool opened = PyArg_ParseTuple(
        arguments, "(sz)iOpO&O&O&O&O&O&", &name.back_end, &name.library, &ordinal, &allocator,
        &queues_on_host, ebb_py_size, &options.device_bytes, ebb_py_size, &options.margin_bytes,
        ebb_py_size, &options.page_bytes, ebb_py_size, &options.pinned_bytes, ebb_py_size,
        &options.segment_bytes, ebb_py_disk, &options.disk);
    options.callbacks = ebb_py_callbacks(allocator, queues_on_host);
    ebb_device *device = NULL;
    ebb_py_caller caller = {0};
    opened = opened && EBB_CALL(open_both(name, ordinal, &options, &device));
    PyMem_Free((void *)options.disk.folders);
    return opened ? ebb_py_device(device, options.driver, allocator) : NULL;
}

static PyObject *device_close(PyObject *Py_UNUSED(module), PyObject *arguments) {
    EBB_PARSE_WITH_CALLER("")
    return EBB_NONE_AFTER(ebb_device_close(caller.device, caller.stream));
}

static PyObject *device_is_paging(PyObject *Py_UNUSED(module), PyObject *arguments) {
    bool is_paging = false;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(is_paging = ebb_device_is_paging(caller.device));
    return PyBool_FromLong(is_paging);
}

static PyObject *device_adopt(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owner = NULL;
    ebb_device_storage storage = {0};
    ebb_identity identity = {0};
    int fixed = 0;
    EBB_PARSE_WITH_CALLER("OKO&piK", &owner, &storage.address, ebb_py_size, &storage.size_bytes,
                          &fixed, &identity.role, &identity.key)
    storage.owner = Py_NewRef(owner);
    storage.fixed = fixed;
    ebb_block *block = NULL;
    if (!EBB_CALL(ebb_device_adopt(caller.device, caller.stream, storage, identity, &block))) {
        Py_DECREF(owner);
        return NULL;
    }
    return ebb_py_handle(&caller, EBB_DROP_BLOCK, block, (ebb_range){0});
}

static PyObject *device_make_state(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    int is_mappable = 0;
    ebb_block *block = NULL;
    EBB_PARSE_WITH_CALLER("O&p", ebb_py_size, &size_bytes, &is_mappable)
    return EBB_CALL(ebb_device_make_state(caller.device, size_bytes, is_mappable, &block))
               ? ebb_py_handle(&caller, EBB_DROP_BLOCK, block, (ebb_range){0})
               : NULL;
}

static PyObject *device_copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_block *block = NULL;
    size_t offset_bytes = 0;
    size_t size_bytes = 0;
    void *host = NULL;
    int write = 0;
    EBB_PARSE_WITH_CALLER("O&O&O&O&p", ebb_py_pointer, &block, ebb_py_size, &offset_bytes,
                          ebb_py_size, &size_bytes, ebb_py_address, &host, &write)
    return EBB_NONE_AFTER(ebb_device_transfer(caller.device, caller.stream, block, offset_bytes,
                                              size_bytes, host, write));
}

static PyObject *device_make_room(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    EBB_PARSE_WITH_CALLER("O&", ebb_py_size, &size_bytes)
    return EBB_NONE_AFTER(ebb_device_make_room(caller.device, caller.stream, size_bytes));
}

static PyObject *device_notify(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_notice_kind kind = EBB_CHANGED;
    ebb_block *block = NULL;
    EBB_PARSE_WITH_CALLER("iO&", &kind, ebb_py_pointer, &block)
    ebb_sched_notify(caller.sched, kind, block);
    Py_RETURN_NONE;
}

static PyObject *device_sum_squares(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_block *block = NULL;
    EBB_PARSE_WITH_CALLER("O&", ebb_py_pointer, &block)
    return EBB_NONE_AFTER(ebb_device_sum_squares(caller.device, caller.stream, block));
}

PyMethodDef ebb_py_device_methods[] = {
    EBB_METHOD(device_open),      EBB_METHOD(device_close),
    EBB_METHOD(device_is_paging), {"abandon_devices", ebb_py_abandon_devices, METH_NOARGS, NULL},
    EBB_METHOD(device_adopt),     EBB_METHOD(device_make_state),
    EBB_METHOD(device_copy),      EBB_METHOD(device_make_room),
    EBB_METHOD(device_notify),    EBB_METHOD(device_sum_squares),
    {NULL, NULL, 0, NULL}};
