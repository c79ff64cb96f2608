/* A step's record as plain Python data. ebbtide/_trace/trace.py describes the layout. */
#ifndef EBB_RECORD_OBJECT_H
#define EBB_RECORD_OBJECT_H

#include "binding.h"
#include "plan/step.h"

/* A new dict that shares nothing with `record`, or NULL with an exception set. Needs the GIL. */
PyObject *ebb_py_record(const ebb_step_trace *record);

#endif
