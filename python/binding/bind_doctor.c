/* What `ebbtide doctor` and the choice of a swap folder ask of the library. */
#include "binding.h"

#include "base/error.h"
#include "base/numbers.h"
#include "io/queue_files.h"
#include "io/sweep.h"
#include "os/cpu.h"
#include "os/filesystem.h"
#include "os/thread.h"

#define MOST_SWEPT_BYTES (512 * EBB_MIB)
#define SWEEP_LIMIT_NS 500000000

typedef struct findings {
    ebb_queue_info info;
    ebb_error uring_refusal;
    uint64_t free_bytes;
    ebb_sweep write;
    ebb_sweep read;
} findings;

static ebb_status measure(ebb_queue *queue, findings *found) {
    EBB_TRY(ebb_queue_describe(queue, &found->info));
    found->free_bytes = ebb_queue_free_bytes(queue);
    /* Leaves room for whoever else uses a disk that is nearly full. */
    size_t range_bytes =
        ebb_max(found->info.block_bytes, ebb_min(found->free_bytes / 4, MOST_SWEPT_BYTES));
    EBB_TRY(ebb_queue_reserve(queue, 0, range_bytes));
    found->write = (ebb_sweep){.direction = EBB_WRITE,
                               .range_bytes = range_bytes,
                               .passes = 1,
                               .outstanding = 2 * (size_t)found->info.depth,
                               .limit_ns = SWEEP_LIMIT_NS};
    EBB_TRY(ebb_sweep_run(queue, &found->write));
    found->read = found->write;
    found->read.direction = EBB_READ;
    found->read.range_bytes = found->write.moved_bytes;
    return ebb_sweep_run(queue, &found->read);
}

static ebb_status examine(const char *folder, findings *found) {
    ebb_queue_options options = {
        .struct_size = sizeof options, .folders = &folder, .folder_count = 1};
    ebb_queue *queue = NULL;
    EBB_TRY(ebb_queue_open(&options, &queue));
    ebb_status status = measure(queue, found);
    ebb_queue_close(queue);
    if (status == EBB_OK && found->info.engine != EBB_ENGINE_URING) {
        /* Insisting on it brings out the reason. */
        options.engine = EBB_ENGINE_URING;
        ebb_error_keep(&found->uring_refusal, ebb_queue_open(&options, &queue));
        ebb_queue_close(queue);
    }
    return status;
}

static PyObject *examine_folder(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *folder = NULL;
    findings found = {.info.struct_size = sizeof found.info};
    EBB_PARSE("y", &folder)
    if (!EBB_CALL(examine(folder, &found))) {
        return NULL;
    }
    const char *refusal = found.uring_refusal.message;
    return Py_BuildValue("sNNNKdd", found.info.engine == EBB_ENGINE_URING ? "io_uring" : "threads",
                         PyUnicode_DecodeFSDefault(refusal), PyBool_FromLong(found.info.direct),
                         PyBool_FromLong(found.info.in_memory),
                         (unsigned long long)found.free_bytes, ebb_sweep_bytes_per_s(&found.write),
                         ebb_sweep_bytes_per_s(&found.read));
}

static PyObject *folder_medium(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *folder = NULL;
    if (!PyArg_ParseTuple(arguments, "y", &folder)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread(); /* a server may be slow to answer */
    ebb_medium medium = ebb_os_folder_medium("", folder);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(medium);
}

static PyObject *kernel_facts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("sN", ebb_isa_name(ebb_os_best_isa()), PyBool_FromLong(EBB_HAS_OPENMP));
}

PyMethodDef ebb_py_doctor_methods[] = {EBB_METHOD(examine_folder),
                                       EBB_METHOD(folder_medium),
                                       EBB_METHOD(kernel_facts),
                                       {NULL, NULL, 0, NULL}};
