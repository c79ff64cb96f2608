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

static PyObject *moe_check_router(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_router router;
    EBB_PARSE("O&", parse_router, &router)
    return EBB_NONE_AFTER(ebb_moe_check_router(&router));
}

static PyObject *moe_route(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_router router;
    ebb_moe_matrix logits;
    ebb_moe_routing routing;
    EBB_PARSE("O&O&O&", parse_router, &router, parse_matrix, &logits, parse_routing, &routing)
    return EBB_NONE_AFTER(ebb_moe_route(&router, &logits, &routing));
}

static PyObject *moe_route_backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_router router;
    ebb_moe_matrix logits;
    ebb_moe_routing routing;
    void *grad_weights;
    ebb_moe_matrix grad_logits;
    EBB_PARSE("O&O&O&O&O&", parse_router, &router, parse_matrix, &logits, parse_routing, &routing,
              ebb_py_address, &grad_weights, parse_matrix, &grad_logits)
    return EBB_NONE_AFTER(
        ebb_moe_route_backward(&router, &logits, &routing, grad_weights, &grad_logits));
}

static PyObject *moe_sort(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_routing routing;
    ebb_moe_layout layout;
    EBB_PARSE("O&O&", parse_routing, &routing, parse_layout, &layout)
    return EBB_NONE_AFTER(ebb_moe_sort(&routing, &layout));
}

typedef ebb_status row_mover(const ebb_moe_matrix *from, const int64_t *row_tokens,
                             const ebb_moe_matrix *to);

static PyObject *move_rows(row_mover *move, PyObject *arguments) {
    ebb_moe_matrix from;
    void *row_tokens;
    ebb_moe_matrix to;
    EBB_PARSE("O&O&O&", parse_matrix, &from, ebb_py_address, &row_tokens, parse_matrix, &to)
    return EBB_NONE_AFTER(move(&from, row_tokens, &to));
}

static PyObject *moe_permute(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return move_rows(ebb_moe_permute, arguments);
}

static PyObject *moe_permute_backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return move_rows(ebb_moe_permute_backward, arguments);
}

static PyObject *moe_unpermute(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_matrix rows;
    void *slot_rows;
    void *weights;
    size_t topk;
    ebb_moe_matrix tokens;
    EBB_PARSE("O&O&O&O&O&", parse_matrix, &rows, ebb_py_address, &slot_rows, ebb_py_address,
              &weights, ebb_py_size, &topk, parse_matrix, &tokens)
    return EBB_NONE_AFTER(ebb_moe_unpermute(&rows, slot_rows, weights, topk, &tokens));
}

static PyObject *moe_unpermute_backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ebb_moe_matrix grad_tokens;
    ebb_moe_matrix rows;
    void *slot_rows;
    void *weights;
    size_t topk;
    ebb_moe_matrix grad_rows;
    void *grad_weights;
    EBB_PARSE("O&O&O&O&O&O&O&", parse_matrix, &grad_tokens, parse_matrix, &rows, ebb_py_address,
              &slot_rows, ebb_py_address, &weights, ebb_py_size, &topk, parse_matrix, &grad_rows,
              ebb_py_address, &grad_weights)
    return EBB_NONE_AFTER(ebb_moe_unpermute_backward(&grad_tokens, &rows, slot_rows, weights, topk,
                                                     grad_rows.data ? &grad_rows : NULL,
                                                     grad_weights));
}

static PyObject *moe_place_experts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *loads;
    size_t num_experts;
    size_t num_ranks;
    void *ranks;
    EBB_PARSE("O&O&O&O&", ebb_py_address, &loads, ebb_py_size, &num_experts, ebb_py_size,
              &num_ranks, ebb_py_address, &ranks)
    return EBB_NONE_AFTER(ebb_moe_place_experts(loads, num_experts, num_ranks, ranks));
}

PyMethodDef ebb_py_moe_methods[] = {
    EBB_METHOD(moe_check_router),   EBB_METHOD(moe_route),
    EBB_METHOD(moe_route_backward), EBB_METHOD(moe_sort),
    EBB_METHOD(moe_permute),        EBB_METHOD(moe_permute_backward),
    EBB_METHOD(moe_unpermute),      EBB_METHOD(moe_unpermute_backward),
    EBB_METHOD(moe_place_experts),  {NULL, NULL, 0, NULL}};
