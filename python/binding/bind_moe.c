/* The mixture-of-experts kernels. Structs arrive as tuples of their members, in order. */
#include "binding.h"

#include "ebbtide/moe.h"

_Static_assert(sizeof(long long) == sizeof(int64_t), "the format L fills an int64_t");

static int parse_matrix(PyObject *tuple, void *address) {
    ebb_moe_matrix *matrix = address;
    return PyArg_ParseTuple(tuple, "O&iO&O&O&", ebb_py_address, &matrix->data, &matrix->dtype,
                            ebb_py_size, &matrix->rows, ebb_py_size, &matrix->columns, ebb_py_size,
                            &matrix->row_stride);
}

static int parse_router(PyObject *tuple, void *address) {
    ebb_moe_router *router = address;
    router->struct_size = sizeof *router;
    return PyArg_ParseTuple(tuple, "LLiiO&LLddLL", &router->num_experts, &router->topk,
                            &router->score, &router->drop_policy, ebb_py_address,
                            &router->expert_bias, &router->num_groups, &router->group_topk,
                            &router->scaling_factor, &router->capacity_factor,
                            &router->pad_to_capacity, &router->fix_router);
}

static int parse_routing(PyObject *tuple, void *address) {
    ebb_moe_routing *routing = address;
    routing->struct_size = sizeof *routing;
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&", ebb_py_address, &routing->indices,
                            ebb_py_address, &routing->weights, ebb_py_address, &routing->kept,
                            ebb_py_address, &routing->counts, ebb_py_address,
                            &routing->rows_per_expert, ebb_py_address, &routing->choices);
}

static int parse_layout(PyObject *tuple, void *address) {
    ebb_moe_layout *layout = address;
    layout->struct_size = sizeof *layout;
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&", ebb_py_size, &layout->num_tokens, ebb_py_size,
                            &layout->num_experts, ebb_py_size, &layout->topk, ebb_py_size,
                            &layout->num_rows, ebb_py_address, &layout->row_tokens, ebb_py_address,
                            &layout->slot_rows);
}

static PyObject *check_router(PyObject *Py_UNUSED(module), PyObject *tuple) {
    ebb_moe_router router;
    if (!parse_router(tuple, &router)) {
        return NULL;
    }
    return ebb_py_none_or_raise(ebb_moe_check_router(&router));
}

static PyObject *route(PyObject *Py_UNUSED(module), PyObject *args) {
    ebb_moe_router router;
    ebb_moe_matrix logits;
    ebb_moe_routing routing;
    if (!PyArg_ParseTuple(args, "O&O&O&", parse_router, &router, parse_matrix, &logits,
                          parse_routing, &routing)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_moe_route(&router, &logits, &routing));
    return ebb_py_none_or_raise(status);
}

static PyObject *route_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    ebb_moe_router router;
    ebb_moe_matrix logits;
    ebb_moe_routing routing;
    void *grad_weights;
    ebb_moe_matrix grad_logits;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&", parse_router, &router, parse_matrix, &logits,
                          parse_routing, &routing, ebb_py_address, &grad_weights, parse_matrix,
                          &grad_logits)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(
        status = ebb_moe_route_backward(&router, &logits, &routing, grad_weights, &grad_logits));
    return ebb_py_none_or_raise(status);
}

static PyObject *sort(PyObject *Py_UNUSED(module), PyObject *args) {
    ebb_moe_routing routing;
    ebb_moe_layout layout;
    if (!PyArg_ParseTuple(args, "O&O&", parse_routing, &routing, parse_layout, &layout)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_moe_sort(&routing, &layout));
    return ebb_py_none_or_raise(status);
}

typedef ebb_status row_mover(const ebb_moe_matrix *from, const int64_t *row_tokens,
                             const ebb_moe_matrix *to);

static PyObject *move_rows(row_mover *move, PyObject *args) {
    ebb_moe_matrix from;
    void *row_tokens;
    ebb_moe_matrix to;
    if (!PyArg_ParseTuple(args, "O&O&O&", parse_matrix, &from, ebb_py_address, &row_tokens,
                          parse_matrix, &to)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = move(&from, row_tokens, &to));
    return ebb_py_none_or_raise(status);
}

static PyObject *permute(PyObject *Py_UNUSED(module), PyObject *args) {
    return move_rows(ebb_moe_permute, args);
}

static PyObject *permute_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    return move_rows(ebb_moe_permute_backward, args);
}

static PyObject *unpermute(PyObject *Py_UNUSED(module), PyObject *args) {
    ebb_moe_matrix rows;
    void *slot_rows;
    void *weights;
    size_t topk;
    ebb_moe_matrix tokens;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&", parse_matrix, &rows, ebb_py_address, &slot_rows,
                          ebb_py_address, &weights, ebb_py_size, &topk, parse_matrix, &tokens)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_moe_unpermute(&rows, slot_rows, weights, topk, &tokens));
    return ebb_py_none_or_raise(status);
}

static PyObject *unpermute_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    ebb_moe_matrix grad_tokens;
    ebb_moe_matrix rows;
    void *slot_rows;
    void *weights;
    size_t topk;
    ebb_moe_matrix grad_rows;
    void *grad_weights;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&", parse_matrix, &grad_tokens, parse_matrix, &rows,
                          ebb_py_address, &slot_rows, ebb_py_address, &weights, ebb_py_size, &topk,
                          parse_matrix, &grad_rows, ebb_py_address, &grad_weights)) {
        return NULL;
    }
    ebb_status status;
    EBB_WITHOUT_GIL(status = ebb_moe_unpermute_backward(&grad_tokens, &rows, slot_rows, weights,
                                                        topk, grad_rows.data ? &grad_rows : NULL,
                                                        grad_weights));
    return ebb_py_none_or_raise(status);
}

static PyObject *place_experts(PyObject *Py_UNUSED(module), PyObject *args) {
    void *loads;
    size_t num_experts;
    size_t num_ranks;
    void *ranks;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", ebb_py_address, &loads, ebb_py_size, &num_experts,
                          ebb_py_size, &num_ranks, ebb_py_address, &ranks)) {
        return NULL;
    }
    return ebb_py_none_or_raise(ebb_moe_place_experts(loads, num_experts, num_ranks, ranks));
}

PyMethodDef ebb_py_moe_methods[] = {
    {"moe_check_router", check_router, METH_O, NULL},
    {"moe_route", route, METH_VARARGS, NULL},
    {"moe_route_backward", route_backward, METH_VARARGS, NULL},
    {"moe_sort", sort, METH_VARARGS, NULL},
    {"moe_permute", permute, METH_VARARGS, NULL},
    {"moe_permute_backward", permute_backward, METH_VARARGS, NULL},
    {"moe_unpermute", unpermute, METH_VARARGS, NULL},
    {"moe_unpermute_backward", unpermute_backward, METH_VARARGS, NULL},
    {"moe_place_experts", place_experts, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
