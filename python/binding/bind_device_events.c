/* The device runtime's blocks, the events of a step, and updates. */
#include "device_objects.h"

/* Declares `caller`, which is every function's first argument, and parses the others. */
#define PARSE(format, ...)                                                                     \
    (void)module;                                                                              \
    ebb_py_caller caller;                                                                      \
    if (!PyArg_ParseTuple(arguments, "O&" format, ebb_py_tier_caller, &caller, __VA_ARGS__)) { \
        return NULL;                                                                           \
    }

static PyObject *tier_adopt(PyObject *module, PyObject *arguments) {
    PyObject *owner = NULL;
    ebb_tier_storage storage = {0};
    ebb_identity identity = {0};
    int fixed = 0;
    PARSE("OKO&piK", &owner, &storage.address, ebb_py_size, &storage.size_bytes, &fixed,
          &identity.role, &identity.key)
    storage.owner = Py_NewRef(owner);
    storage.fixed = fixed;
    ebb_tier_block *block = NULL;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status =
                        ebb_tier_adopt(caller.runtime, caller.stream, storage, identity, &block));
    if (status != EBB_OK) {
        Py_DECREF(owner);
    }
    return ebb_py_handle(&caller, status, EBB_PY_BLOCK, block);
}

static PyObject *tier_make_state(PyObject *module, PyObject *arguments) {
    size_t count = 0;
    ebb_update_array array = EBB_ARRAY_EXP_AVG;
    PARSE("O&i", ebb_py_size, &count, &array)
    ebb_tier_block *block = NULL;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_tier_make_state(caller.runtime, count, array, &block));
    return ebb_py_handle(&caller, status, EBB_PY_BLOCK, block);
}

static PyObject *tier_copy(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    size_t offset_bytes = 0;
    size_t size_bytes = 0;
    void *host = NULL;
    int write = 0;
    PARSE("O&O&O&O&p", ebb_py_block, &block, ebb_py_size, &offset_bytes, ebb_py_size, &size_bytes,
          ebb_py_address, &host, &write)
    EBB_RETURN_NONE_AFTER(
        write
            ? ebb_tier_write(caller.runtime, caller.stream, block, offset_bytes, size_bytes, host)
            : ebb_tier_read(caller.runtime, caller.stream, block, offset_bytes, size_bytes, host));
}

static PyObject *tier_discard(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    size_t offset_bytes = 0;
    size_t size_bytes = 0;
    PARSE("O&O&O&", ebb_py_block, &block, ebb_py_size, &offset_bytes, ebb_py_size, &size_bytes)
    EBB_RETURN_NONE_AFTER(ebb_tier_discard(caller.runtime, block, offset_bytes, size_bytes));
}

static PyObject *tier_is_damaged(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    bool damaged = false;
    PARSE("O&", ebb_py_block, &block)
    EBB_WITHOUT_GIL(damaged = block && ebb_tier_is_damaged(caller.runtime, block));
    return PyBool_FromLong(damaged);
}

static PyObject *tier_make_room(PyObject *module, PyObject *arguments) {
    size_t size_bytes = 0;
    PARSE("O&", ebb_py_size, &size_bytes)
    EBB_RETURN_NONE_AFTER(ebb_tier_make_room(caller.runtime, caller.stream, size_bytes));
}

static PyObject *tier_begin(PyObject *module, PyObject *arguments) {
    ebb_activity activity = EBB_IDLE;
    PARSE("i", &activity)
    EBB_RETURN_NONE_AFTER(ebb_tier_begin(caller.runtime, caller.stream, activity));
}

static PyObject *tier_end_step(PyObject *module, PyObject *tuple) {
    (void)module;
    ebb_py_caller caller;
    if (!ebb_py_tier_caller(tuple, &caller)) {
        return NULL;
    }
    EBB_RETURN_NONE_AFTER(ebb_tier_end_step(caller.runtime, caller.stream));
}

static PyObject *tier_acquire(PyObject *module, PyObject *arguments) {
    unsigned long long key = 0;
    PyObject *list = NULL;
    int write = 0;
    PARSE("KO!p", &key, &PyList_Type, &list, &write)
    size_t count = (size_t)PyList_Size(list);
    ebb_tier_block **blocks = (ebb_tier_block **)PyMem_Calloc(count + 1, sizeof(ebb_tier_block *));
    if (!blocks) {
        return PyErr_NoMemory();
    }
    bool parsed = true;
    for (size_t i = 0; i < count && parsed; i++) {
        parsed = ebb_py_block(PyList_GetItem(list, (Py_ssize_t)i), (void *)&blocks[i]);
    }
    ebb_tier_hold *hold = NULL;
    ebb_status status = EBB_OK;
    if (parsed) {
        EBB_WITHOUT_GIL(status = ebb_tier_acquire(caller.runtime, caller.stream, key, blocks, count,
                                                  write, &hold));
    }
    PyMem_Free((void *)blocks);
    return parsed ? ebb_py_handle(&caller, status, EBB_PY_HOLD, hold) : NULL;
}

static PyObject *tier_save(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    int offload = 0;
    size_t layer = 0;
    PARSE("O&pO&", ebb_py_block, &block, &offload, ebb_py_size, &layer)
    ebb_tier_saved *saved = NULL;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(
        status = ebb_tier_save(caller.runtime, caller.stream, block, offload, layer, &saved));
    return ebb_py_handle(&caller, status, EBB_PY_SAVED, saved);
}

static PyObject *tier_restore(PyObject *module, PyObject *arguments) {
    ebb_tier_saved *saved = NULL;
    PARSE("O&", ebb_py_saved, &saved)
    ebb_tier_hold *hold = NULL;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_tier_restore(caller.runtime, caller.stream, saved, &hold));
    return ebb_py_handle(&caller, status, EBB_PY_HOLD, hold);
}

static PyObject *tier_let_go(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    PARSE("O&", ebb_py_block, &block)
    ebb_tier_let_go(caller.runtime, block);
    Py_RETURN_NONE;
}

static PyObject *tier_changed(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    PARSE("O&", ebb_py_block, &block)
    ebb_tier_changed(caller.runtime, block);
    Py_RETURN_NONE;
}

static PyObject *tier_sum_squares(PyObject *module, PyObject *arguments) {
    ebb_tier_block *block = NULL;
    PARSE("O&", ebb_py_block, &block)
    EBB_RETURN_NONE_AFTER(ebb_tier_sum_squares(caller.runtime, caller.stream, block));
}

static PyObject *tier_expect_update(PyObject *module, PyObject *arguments) {
    ebb_tier_task task = {.options = {.struct_size = sizeof task.options, .round_gradient = 1}};
    ebb_adamw_options *options = &task.options;
    ebb_tier_block **arrays = task.arrays;
    PARSE("K(ddddddKK)iiO&(O&O&O&O&O&O&)O&O&", &task.key, &options->lr, &options->beta1,
          &options->beta2, &options->eps, &options->weight_decay, &options->gradient_scale,
          &options->step, &options->maximize, &task.dtype, &task.gradient_dtype, ebb_py_size,
          &task.count, ebb_py_block, &arrays[0], ebb_py_block, &arrays[1], ebb_py_block, &arrays[2],
          ebb_py_block, &arrays[3], ebb_py_block, &arrays[4], ebb_py_block, &arrays[5], ebb_py_size,
          &task.parameter_offset_bytes, ebb_py_size, &task.gradient_offset_bytes)
    ebb_tier_update *update = NULL;
    ebb_status status = EBB_OK;
    EBB_WITHOUT_GIL(status = ebb_tier_expect_update(caller.runtime, &task, &update));
    return ebb_py_handle(&caller, status, EBB_PY_UPDATE, update);
}

static PyObject *tier_run_update(PyObject *module, PyObject *arguments) {
    ebb_tier_update *update = NULL;
    PARSE("O&", ebb_py_update, &update)
    EBB_RETURN_NONE_AFTER(ebb_tier_run_update(caller.runtime, caller.stream, update));
}

PyMethodDef ebb_py_device_events_methods[] = {
    {"tier_adopt", tier_adopt, METH_VARARGS, NULL},
    {"tier_make_state", tier_make_state, METH_VARARGS, NULL},
    {"tier_copy", tier_copy, METH_VARARGS, NULL},
    {"tier_discard", tier_discard, METH_VARARGS, NULL},
    {"tier_is_damaged", tier_is_damaged, METH_VARARGS, NULL},
    {"tier_make_room", tier_make_room, METH_VARARGS, NULL},
    {"tier_begin", tier_begin, METH_VARARGS, NULL},
    {"tier_end_step", tier_end_step, METH_O, NULL},
    {"tier_acquire", tier_acquire, METH_VARARGS, NULL},
    {"tier_save", tier_save, METH_VARARGS, NULL},
    {"tier_restore", tier_restore, METH_VARARGS, NULL},
    {"tier_let_go", tier_let_go, METH_VARARGS, NULL},
    {"tier_changed", tier_changed, METH_VARARGS, NULL},
    {"tier_sum_squares", tier_sum_squares, METH_VARARGS, NULL},
    {"tier_expect_update", tier_expect_update, METH_VARARGS, NULL},
    {"tier_run_update", tier_run_update, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL}};
