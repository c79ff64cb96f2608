/* What only RAM has: the allocator hook, the session, its blocks, and the gradient norm. */
#include "binding.h"
#include "os/capacity.h"
#include "os/thread.h"

static PyObject *hook(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *library = NULL;
    ebb_hook_kind kind = EBB_HOOK_HEAP;
    EBB_PARSE("si", &library, &kind)
    return EBB_NONE_AFTER(ebb_hook(library, kind));
}

static PyObject *hook_call_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyLong_FromUnsignedLongLong(ebb_hook_call_count());
}

static PyObject *memory_limit(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t rank_count = 1;
    if (!PyArg_ParseTuple(arguments, "|O&", ebb_py_size, &rank_count)) {
        return NULL;
    }
    return PyLong_FromSize_t(ebb_capacity_per_rank(ebb_os_capacity(""), rank_count));
}

static PyObject *available_memory(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t rank_count = 1;
    size_t size_bytes = 0;
    EBB_PARSE("O&", ebb_py_size, &rank_count)
    return EBB_CALL(ebb_ram_available_bytes(rank_count, &size_bytes))
               ? PyLong_FromSize_t(size_bytes)
               : NULL;
}

static PyObject *open_session(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_ram_options options = {0};
    ebb_py_caller caller;
    bool opened =
        ebb_py_parse_caller(Py_None, &caller) &&
        PyArg_ParseTuple(arguments, "O&O&O&", ebb_py_size, &options.budget_bytes, ebb_py_size,
                         &options.margin_bytes, ebb_py_disk, &options.disk) &&
        EBB_CALL(ebb_ram_open(ebb_process_ram(), &options));
    PyMem_Free((void *)options.disk.folders);
    return opened ? Py_NewRef(Py_None) : NULL;
}

static PyObject *close_session(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    ebb_py_caller caller = {0};
    return EBB_NONE_AFTER(ebb_ram_close(ebb_process_ram()));
}

static PyObject *declare(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *storage = NULL;
    ebb_identity identity;
    return PyArg_ParseTuple(arguments, "O&iK", ebb_py_address, &storage, &identity.role,
                            &identity.key)
               ? PyBool_FromLong(ebb_ram_declare(ebb_process_ram(), storage, identity))
               : NULL;
}

static PyObject *make(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    void *source = NULL;
    ebb_identity identity = {.role = EBB_ROLE_UNKNOWN};
    EBB_PARSE("O&O&|iK", ebb_py_size, &size_bytes, ebb_py_address, &source, &identity.role,
              &identity.key)
    void *storage = NULL;
    const ebb_identity *known = identity.role == EBB_ROLE_UNKNOWN ? NULL : &identity;
    return EBB_CALL(ebb_ram_make(ebb_process_ram(), size_bytes, source, known, &storage))
               ? ebb_py_handle(&caller, EBB_FREE_BLOCK, storage,
                               (ebb_range){storage, 0, size_bytes})
               : NULL;
}

static PyObject *vacate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    EBB_PARSE("|O&", ebb_py_size, &size_bytes)
    return EBB_NONE_AFTER(ebb_ram_vacate(ebb_process_ram(), size_bytes));
}

static PyObject *is_crowded(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(ebb_ram_is_crowded(ebb_process_ram()));
}

static PyObject *limit_teams(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int depth = 0;
    EBB_PARSE("i", &depth)
    return PyLong_FromLong(ebb_os_thread_limit_teams(depth));
}

static PyObject *gradient_ready(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *storage = NULL;
    unsigned long long key = 0;
    ebb_dtype dtype = EBB_F32;
    size_t count = 0;
    EBB_PARSE("O&KiO&", ebb_py_address, &storage, &key, &dtype, ebb_py_size, &count)
    return EBB_NONE_AFTER(ebb_ram_gradient_ready(ebb_process_ram(), storage, key, dtype, count));
}

static PyObject *sum_squares(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_range range;
    ebb_dtype dtype = EBB_F32;
    double sum = 0;
    EBB_PARSE("O&i", ebb_py_range, &range, &dtype)
    return EBB_CALL(ebb_ram_sum_squares(ebb_process_ram(), range, dtype, &sum))
               ? PyFloat_FromDouble(sum)
               : NULL;
}

PyMethodDef ebb_py_ram_methods[] = {EBB_METHOD(hook),           EBB_METHOD(hook_call_count),
                                    EBB_METHOD(memory_limit),   EBB_METHOD(available_memory),
                                    EBB_METHOD(open_session),   EBB_METHOD(close_session),
                                    EBB_METHOD(declare),        EBB_METHOD(make),
                                    EBB_METHOD(vacate),         EBB_METHOD(is_crowded),
                                    EBB_METHOD(gradient_ready), EBB_METHOD(sum_squares),
                                    EBB_METHOD(limit_teams),    {NULL, NULL, 0, NULL}};
