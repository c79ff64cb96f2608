/* Streams, which cross the boundary as addresses. ebbtide._checkpoint.stream.Stream owns each. */
#include "binding.h"

#include "io/stream.h"

static PyObject *stream_start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    size_t size_bytes;
    int create;
    EBB_PARSE("yO&p", &path, ebb_py_size, &size_bytes, &create)
    ebb_stream *stream;
    return EBB_CALL(ebb_stream_open(path, size_bytes, create, &stream)) ? PyLong_FromVoidPtr(stream)
                                                                        : NULL;
}

static PyObject *stream_move(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *stream, *data;
    size_t size_bytes;
    int write;
    EBB_PARSE("O&O&O&p", ebb_py_address, &stream, ebb_py_address, &data, ebb_py_size, &size_bytes,
              &write)
    return EBB_NONE_AFTER(ebb_stream_move(stream, write, data, size_bytes));
}

static PyObject *stream_take_crc32c(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *stream;
    return PyArg_ParseTuple(arguments, "O&", ebb_py_address, &stream)
               ? PyLong_FromUnsignedLong(ebb_stream_take_crc32c(stream))
               : NULL;
}

static PyObject *stream_close(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *stream;
    int finish;
    EBB_PARSE("O&p", ebb_py_address, &stream, &finish)
    bool is_well = EBB_CALL(finish ? ebb_stream_finish(stream) : EBB_OK);
    EBB_WITHOUT_GIL(ebb_stream_close(stream));
    return is_well ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef ebb_py_stream_methods[] = {EBB_METHOD(stream_start),
                                       EBB_METHOD(stream_move),
                                       EBB_METHOD(stream_take_crc32c),
                                       EBB_METHOD(stream_close),
                                       {NULL, NULL, 0, NULL}};
