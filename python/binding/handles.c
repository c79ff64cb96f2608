/* A device, and what a scheduler hands out, as Python objects. */
#include <string.h>

#include "binding.h"

#define DEVICE_CAPSULE "ebbtide.device"

typedef struct device_object {
    ebb_device *device;
    ebb_driver *driver;
    PyObject *allocator;
    unsigned era;
} device_object;

typedef struct handle_object {
    PyObject base;
    ebb_notice_kind farewell;
    void *pointer;
    PyObject *device; /* NULL for RAM */
    ebb_range bytes;
} handle_object;

/* Devices of an earlier era are abandoned. */
static unsigned era;

PyObject *ebb_py_abandon_devices(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    era++;
    Py_RETURN_NONE;
}

static void shut_down(ebb_device *device, ebb_driver *driver) {
    ebb_device_destroy(device);
    (void)driver->table->close(driver); /* nobody is left to tell */
}

static void destroy_device(PyObject *capsule) {
    device_object *self = PyCapsule_GetPointer(capsule, DEVICE_CAPSULE);
    if (self->era == era) {
        shut_down(self->device, self->driver);
    }
    Py_DECREF(self->allocator);
    PyMem_Free(self);
}

PyObject *ebb_py_device(ebb_device *device, ebb_driver *driver, PyObject *allocator) {
    device_object *self = PyMem_Malloc(sizeof *self);
    PyObject *capsule =
        self ? PyCapsule_New(self, DEVICE_CAPSULE, destroy_device) : PyErr_NoMemory();
    if (!self || !capsule) {
        shut_down(device, driver);
        PyMem_Free(self);
        return NULL;
    }
    *self = (device_object){device, driver, Py_NewRef(allocator), era};
    return capsule;
}

int ebb_py_parse_caller(PyObject *object, void *caller) {
    ebb_py_caller *parsed = caller;
    *parsed = (ebb_py_caller){.sched = ebb_ram_sched(ebb_process_ram())};
    if (object == Py_None) {
        return parsed->sched || PyErr_NoMemory();
    }
    const device_object *self = PyArg_ParseTuple(object, "OO&O", &parsed->object, ebb_py_address,
                                                 &parsed->stream, &parsed->poll)
                                    ? PyCapsule_GetPointer(parsed->object, DEVICE_CAPSULE)
                                    : NULL;
    if (!self) {
        return 0;
    }
    if (self->era != era) {
        PyErr_SetString(PyExc_RuntimeError, "tensors that are paged on a GPU cannot be used in a "
                                            "forked process, or once Python is exiting");
        return 0;
    }
    parsed->device = self->device;
    parsed->sched = ebb_device_sched(self->device);
    parsed->allocator = self->allocator;
    return 1;
}

static void give_up(PyObject *device, ebb_notice_kind farewell, void *pointer) {
    const device_object *self = device ? PyCapsule_GetPointer(device, DEVICE_CAPSULE) : NULL;
    if (farewell == EBB_FREE_BLOCK) {
        (void)ebb_ram_free(ebb_process_ram(), pointer);
    } else if (!self) {
        ebb_sched_notify(ebb_ram_sched(ebb_process_ram()), farewell, pointer);
    } else if (self->era == era) {
        ebb_sched_notify(ebb_device_sched(self->device), farewell, pointer);
    }
}

static void destroy_handle(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    const handle_object *self = (handle_object *)object;
    give_up(self->device, self->farewell, self->pointer);
    Py_XDECREF(self->device);
    PyObject_Free(object);
    Py_DECREF(type);
}

static int show_bytes(PyObject *object, Py_buffer *view, int flags) {
    ebb_range bytes = ((handle_object *)object)->bytes;
    return PyBuffer_FillInfo(view, object, (char *)bytes.storage + bytes.offset_bytes,
                             (Py_ssize_t)bytes.size_bytes, 0, flags);
}

static PyTypeObject *handle_type(void) {
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, (void *)destroy_handle}, {Py_bf_getbuffer, (void *)show_bytes}, {0, NULL}};
    static PyType_Spec spec = {.name = "ebbtide._native.Handle",
                               .basicsize = sizeof(handle_object),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    static PyObject *type;
    type = type ? type : PyType_FromSpec(&spec);
    return (PyTypeObject *)type;
}

PyObject *ebb_py_handle(const ebb_py_caller *caller, ebb_notice_kind farewell, void *pointer,
                        ebb_range bytes) {
    if (!pointer) {
        Py_RETURN_NONE;
    }
    PyTypeObject *type = handle_type();
    handle_object *self = type ? PyObject_New(handle_object, type) : NULL;
    if (!self) {
        give_up(caller->object, farewell, pointer);
        return NULL;
    }
    *self = (handle_object){self->base, farewell, pointer, Py_XNewRef(caller->object), bytes};
    return &self->base;
}

int ebb_py_pointer(PyObject *handle, void *pointer) {
    if (handle != Py_None && Py_TYPE(handle) != handle_type()) {
        PyErr_SetString(PyExc_TypeError, "that is no handle");
        return 0;
    }
    void *found = handle == Py_None ? NULL : ((handle_object *)handle)->pointer;
    memcpy(pointer, (void *)&found, sizeof found);
    return 1;
}

static int storage(PyObject *object, void *pointer) {
    return PyLong_Check(object) ? ebb_py_address(object, pointer) : ebb_py_pointer(object, pointer);
}

int ebb_py_range(PyObject *tuple, void *range) {
    ebb_range *parsed = range;
    return PyArg_ParseTuple(tuple, "O&O&O&", storage, &parsed->storage, ebb_py_size,
                            &parsed->offset_bytes, ebb_py_size, &parsed->size_bytes);
}

int ebb_py_disk(PyObject *tuple, void *options) {
    ebb_queue_options *disk = options;
    PyObject *paths = NULL;
    disk->struct_size = sizeof *disk;
    if (!PyArg_ParseTuple(tuple, "O!iO&II", &PyTuple_Type, &paths, &disk->engine, ebb_py_size,
                          &disk->block_bytes, &disk->depth, &disk->threads)) {
        return 0;
    }
    disk->folder_count = (size_t)PyTuple_Size(paths);
    const char **folders = (const char **)PyMem_Calloc(disk->folder_count + 1, sizeof *folders);
    disk->folders = folders;
    for (size_t i = 0; folders && i < disk->folder_count && !PyErr_Occurred(); i++) {
        folders[i] = PyBytes_AsString(PyTuple_GetItem(paths, (Py_ssize_t)i));
    }
    return (folders || PyErr_NoMemory()) && !PyErr_Occurred();
}
