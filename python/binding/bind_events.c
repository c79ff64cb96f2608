/* The scheduler of either memory: its policy, and the events of a step. */
#include "binding.h"

static const ebb_range NO_BYTES;

static PyObject *set_policy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_policy policy;
    EBB_PARSE_WITH_CALLER("iO&O&O&", &policy.state_mode, ebb_py_size,
                          &policy.optimizer_offload_bytes, ebb_py_size, &policy.prefetch_layers,
                          ebb_py_size, &policy.smallest_bytes)
    return EBB_NONE_AFTER(ebb_sched_set_policy(caller.sched, policy));
}

static PyObject *begin(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_activity activity = EBB_IDLE;
    int claim = 0;
    EBB_PARSE_WITH_CALLER("i|p", &activity, &claim)
    return EBB_NONE_AFTER(ebb_sched_begin(caller.sched, caller.stream, activity, claim));
}

static PyObject *end_step(PyObject *Py_UNUSED(module), PyObject *arguments) {
    EBB_PARSE_WITH_CALLER("")
    return EBB_NONE_AFTER(ebb_sched_end_step(caller.sched, caller.stream));
}

static PyObject *hold(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long key = 0;
    PyObject *list = NULL;
    int write = 0;
    EBB_PARSE_WITH_CALLER("KO!p", &key, &PyList_Type, &list, &write)
    size_t count = (size_t)PyList_Size(list);
    ebb_range *ranges = PyMem_Calloc(count + 1, sizeof *ranges);
    bool is_well = ranges || PyErr_NoMemory();
    for (size_t i = 0; ranges && i < count && is_well; i++) {
        is_well = ebb_py_range(PyList_GetItem(list, (Py_ssize_t)i), &ranges[i]);
    }
    ebb_hold *held = NULL;
    is_well = is_well && EBB_CALL(ebb_sched_hold(caller.sched, caller.stream, key, ranges, count,
                                                 write, &held));
    PyMem_Free(ranges);
    return is_well ? ebb_py_handle(&caller, EBB_END_HOLD, held, NO_BYTES) : NULL;
}

static PyObject *save(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_range range;
    int offload = 0;
    size_t layer = 0;
    ebb_saved *saved = NULL;
    EBB_PARSE_WITH_CALLER("O&pO&", ebb_py_range, &range, &offload, ebb_py_size, &layer)
    return EBB_CALL(ebb_sched_save(caller.sched, caller.stream, range, offload, layer, &saved))
               ? ebb_py_handle(&caller, EBB_DROP_SAVED, saved, NO_BYTES)
               : NULL;
}

static PyObject *restore(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_saved *saved = NULL;
    ebb_range bytes = NO_BYTES;
    ebb_hold *held = NULL;
    EBB_PARSE_WITH_CALLER("O&|O&", ebb_py_pointer, &saved, ebb_py_range, &bytes)
    return EBB_CALL(ebb_sched_restore(caller.sched, caller.stream, saved, &held))
               ? ebb_py_handle(&caller, EBB_END_HOLD, held, bytes)
               : NULL;
}

static PyObject *discard(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_range range;
    EBB_PARSE_WITH_CALLER("O&", ebb_py_range, &range)
    return EBB_NONE_AFTER(caller.device ? ebb_device_discard(caller.device, (void *)range.storage,
                                                             range.offset_bytes, range.size_bytes)
                                        : ebb_ram_discard(ebb_process_ram(), range));
}

static PyObject *is_damaged(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_range range;
    bool damaged = false;
    EBB_PARSE_WITH_CALLER("O&", ebb_py_range, &range)
    EBB_WITHOUT_GIL(damaged = caller.device ? ebb_device_is_damaged(caller.device, range.storage)
                                            : ebb_ram_is_damaged(ebb_process_ram(), range.storage));
    return PyBool_FromLong(damaged);
}

PyMethodDef ebb_py_events_methods[] = {
    EBB_METHOD(set_policy), EBB_METHOD(begin),      EBB_METHOD(end_step),
    EBB_METHOD(hold),       EBB_METHOD(save),       EBB_METHOD(restore),
    EBB_METHOD(discard),    EBB_METHOD(is_damaged), {NULL, NULL, 0, NULL}};
