/* What the scheduler decides and Python carries out: recomputation, and rest. */
#include "binding.h"

static PyObject *next_point(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t point = 0;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(point = ebb_sched_next_point(caller.sched));
    return PyLong_FromSize_t(point);
}

static PyObject *offer_operator(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_offer offer = {0};
    const ebb_saved **sources = offer.sources;
    EBB_PARSE_WITH_CALLER("KKO&O&O&|O&O&O&O&", &offer.key, &offer.cost_ns, ebb_py_size,
                          &offer.scratch_bytes, ebb_py_size, &offer.kept_bytes, ebb_py_pointer,
                          &offer.made, ebb_py_pointer, &sources[0], ebb_py_pointer, &sources[1],
                          ebb_py_pointer, &sources[2], ebb_py_pointer, &sources[3])
    EBB_WITHOUT_GIL(ebb_sched_offer(caller.sched, &offer));
    Py_RETURN_NONE;
}

static PyObject *offer_rerun(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_offer offer = {0};
    EBB_PARSE_WITH_CALLER("KO&O&", &offer.key, ebb_py_size, &offer.first_point, ebb_py_size,
                          &offer.kept_bytes)
    EBB_WITHOUT_GIL(ebb_sched_offer(caller.sched, &offer));
    Py_RETURN_NONE;
}

static PyObject *choices(PyObject *Py_UNUSED(module), PyObject *arguments) {
    bool offers = false;
    size_t count = 0;
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(count = ebb_sched_choices(caller.sched, NULL, 0, &offers));
    uint64_t *keys = PyMem_Calloc(count + 1, sizeof *keys);
    if (!keys) {
        return PyErr_NoMemory();
    }
    EBB_WITHOUT_GIL((void)ebb_sched_choices(caller.sched, keys, count, &offers));
    PyObject *result = Py_BuildValue("y#N", keys, count * sizeof *keys, PyBool_FromLong(offers));
    PyMem_Free(keys);
    return result;
}

static PyObject *skip_save(PyObject *Py_UNUSED(module), PyObject *arguments) {
    EBB_PARSE_WITH_CALLER("")
    return EBB_NONE_AFTER(ebb_sched_skip_save(caller.sched, caller.stream));
}

static PyObject *note_recomputed(PyObject *Py_UNUSED(module), PyObject *arguments) {
    size_t size_bytes = 0;
    EBB_PARSE_WITH_CALLER("O&", ebb_py_size, &size_bytes)
    EBB_WITHOUT_GIL(ebb_sched_note_recomputed(caller.sched, size_bytes));
    Py_RETURN_NONE;
}

static PyObject *check_in(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long key = 0;
    int begins_pass = 0;
    ebb_vigil vigil = EBB_AWAKE;
    EBB_PARSE_WITH_CALLER("Kp", &key, &begins_pass)
    return EBB_CALL(ebb_sched_check_in(caller.sched, caller.stream, key, begins_pass, &vigil))
               ? PyLong_FromLong(vigil)
               : NULL;
}

static PyObject *wake(PyObject *Py_UNUSED(module), PyObject *arguments) {
    EBB_PARSE_WITH_CALLER("")
    EBB_WITHOUT_GIL(ebb_sched_wake(caller.sched));
    Py_RETURN_NONE;
}

PyMethodDef ebb_py_choices_methods[] = {
    EBB_METHOD(next_point), EBB_METHOD(offer_operator), EBB_METHOD(offer_rerun),
    EBB_METHOD(choices),    EBB_METHOD(skip_save),      EBB_METHOD(note_recomputed),
    EBB_METHOD(check_in),   EBB_METHOD(wake),           {NULL, NULL, 0, NULL}};
