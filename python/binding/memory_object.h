/* ebbtide._native.Memory: bytes of the runtime, as a buffer that a tensor can be built on. */
#ifndef EBB_BINDING_MEMORY_OBJECT_H
#define EBB_BINDING_MEMORY_OBJECT_H

#include "binding.h"
#include "memory/ram/hook.h"

/* Takes over a hold, or with no hold the block at `address`, and gives it back when the object
 * dies or cannot be made. */
PyObject *ebb_py_memory(ebb_hold *hold, void *address, size_t size_bytes);

/* Converter for the "O&" format: a tuple (storage, offset, size) to an ebb_range. */
int ebb_py_range(PyObject *tuple, void *range);

#endif
