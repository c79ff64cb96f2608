#include "device_objects.h"

#include <string.h>

#define TIER_CAPSULE "ebbtide.tier"

typedef struct tier_object {
    ebb_tier_runtime *runtime;
    ebb_driver *device;
    PyObject *allocator;
    unsigned era;
} tier_object;

static const char *const handle_names[] = {[EBB_PY_BLOCK] = "ebbtide.tier.block",
                                           [EBB_PY_HOLD] = "ebbtide.tier.hold",
                                           [EBB_PY_SAVED] = "ebbtide.tier.saved",
                                           [EBB_PY_UPDATE] = "ebbtide.tier.update"};

/* Runtimes of an earlier era are abandoned. */
static unsigned era;

void ebb_py_abandon_tiers(void) {
    era++;
}

static void shut_down(ebb_tier_runtime *runtime, ebb_driver *device) {
    ebb_tier_destroy(runtime);
    (void)device->table->close(device); /* nobody is left to tell */
}

static void destroy_tier(PyObject *capsule) {
    tier_object *tier = PyCapsule_GetPointer(capsule, TIER_CAPSULE);
    if (tier->era == era) {
        shut_down(tier->runtime, tier->device);
    }
    Py_DECREF(tier->allocator);
    PyMem_Free(tier);
}

PyObject *ebb_py_tier(ebb_tier_runtime *runtime, ebb_driver *device, PyObject *allocator) {
    tier_object *tier = PyMem_Malloc(sizeof *tier);
    PyObject *capsule = tier ? PyCapsule_New(tier, TIER_CAPSULE, destroy_tier) : PyErr_NoMemory();
    if (!tier || !capsule) {
        shut_down(runtime, device);
        PyMem_Free(tier);
        return NULL;
    }
    *tier = (tier_object){runtime, device, Py_NewRef(allocator), era};
    return capsule;
}

int ebb_py_tier_caller(PyObject *tuple, void *caller) {
    ebb_py_caller *parsed = caller;
    void *stream = NULL;
    if (!PyArg_ParseTuple(tuple, "OO&", &parsed->object, ebb_py_address, &stream)) {
        return 0;
    }
    const tier_object *tier = PyCapsule_GetPointer(parsed->object, TIER_CAPSULE);
    if (!tier) {
        return 0;
    }
    if (tier->era != era) {
        PyErr_SetString(PyExc_RuntimeError, "tensors that are paged on a GPU cannot be used in a "
                                            "forked process, or once Python is exiting");
        return 0;
    }
    parsed->runtime = tier->runtime;
    parsed->stream = stream;
    return 1;
}

static void give_up(ebb_tier_runtime *runtime, const char *name, void *handle) {
    if (name == handle_names[EBB_PY_BLOCK]) {
        ebb_tier_drop(runtime, handle);
    } else if (name == handle_names[EBB_PY_HOLD]) {
        ebb_tier_release(runtime, handle);
    } else if (name == handle_names[EBB_PY_SAVED]) {
        ebb_tier_forget(runtime, handle);
    } else {
        ebb_tier_drop_update(runtime, handle);
    }
}

static void destroy_handle(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    PyObject *object = PyCapsule_GetContext(capsule);
    const tier_object *tier = PyCapsule_GetPointer(object, TIER_CAPSULE);
    if (tier->era == era) {
        give_up(tier->runtime, name, PyCapsule_GetPointer(capsule, name));
    }
    Py_DECREF(object);
}

PyObject *ebb_py_handle(const ebb_py_caller *caller, ebb_status status, ebb_py_handle_kind kind,
                        void *handle) {
    if (!ebb_py_tier_succeeded(status)) {
        return NULL;
    }
    if (!handle) {
        Py_RETURN_NONE;
    }
    PyObject *capsule = PyCapsule_New(handle, handle_names[kind], destroy_handle);
    if (!capsule) {
        give_up(caller->runtime, handle_names[kind], handle);
        return NULL;
    }
    (void)PyCapsule_SetContext(capsule, Py_NewRef(caller->object));
    return capsule;
}

static int convert(PyObject *object, ebb_py_handle_kind kind, void *handle) {
    void *pointer = object == Py_None ? NULL : PyCapsule_GetPointer(object, handle_names[kind]);
    memcpy(handle, (void *)&pointer, sizeof pointer);
    return object == Py_None || pointer;
}

int ebb_py_block(PyObject *object, void *block) {
    return convert(object, EBB_PY_BLOCK, block);
}

int ebb_py_saved(PyObject *object, void *saved) {
    return convert(object, EBB_PY_SAVED, saved);
}

int ebb_py_update(PyObject *object, void *update) {
    return convert(object, EBB_PY_UPDATE, update);
}
