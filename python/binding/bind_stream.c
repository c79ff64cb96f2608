/* Streams, which cross the boundary as addresses. ebbtide._checkpoint.stream.Stream owns each. */
#include "binding.h"

#include "io/stream.h"

static PyObject *stream_start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    size_t size_bytes;
    int create;
    if (!PyArg_ParseTuple(arguments, "yO&p", &path, ebb_py_size, &size_bytes, &create)) {
        return NULL;
    }
    ebb_stream *stream;
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_stream_open(path, size_bytes, create, &stream));
    return status == EBB_OK ? PyLong_FromVoidPtr(stream) : ebb_py_raise(status);
}

static PyObject *stream_move(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *stream, *data;
    size_t size_bytes;
    int write;
    if (!PyArg_ParseTuple(arguments, "O&O&O&p", ebb_py_address, &stream, ebb_py_address, &data,
                          ebb_py_size, &size_bytes, &write)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_stream_move(stream, write, data, size_bytes));
    return ebb_py_none_or_raise(status);
}

static PyObject *stream_take_crc32c(PyObject *Py_UNUSED(module), PyObject *address) {
    void *stream;
    return ebb_py_address(address, &stream)
               ? PyLong_FromUnsignedLong(ebb_stream_take_crc32c(stream))
               : NULL;
}

static PyObject *stream_close(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *stream;
    int finish;
    if (!PyArg_ParseTuple(arguments, "O&p", ebb_py_address, &stream, &finish)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = finish ? ebb_stream_finish(stream) : EBB_OK; ebb_stream_close(stream));
    return ebb_py_none_or_raise(status);
}

PyMethodDef ebb_py_stream_methods[] = {
    {"stream_start", stream_start, METH_VARARGS, "Create or open a file of the given size."},
    {"stream_move", stream_move, METH_VARARGS, "Write or read the next bytes."},
    {"stream_take_crc32c", stream_take_crc32c, METH_O, "The checksum since the previous call."},
    {"stream_close", stream_close, METH_VARARGS, "Close, after making the file durable if asked."},
    {NULL, NULL, 0, NULL}};
