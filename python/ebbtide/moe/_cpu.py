"""The operators on a CPU: hands tensors to the C kernels."""

import torch
from torch import Tensor

from .. import _native
from .._base.tensors import DTYPE_CODES, span_count
from . import _buffers
from ._checks import check_matrix, check_shape
from ._portable import deliver
from ._rules import Rules


def _array(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """C sees only an address, so the type and the size are checked here."""
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    check_shape(name, tensor, shape)
    _check_storage(name, tensor)
    return tensor.contiguous()


def _check_storage(name: str, tensor: Tensor) -> None:
    """Code that saves memory by hand shrinks storages under their tensors."""
    end_bytes = (tensor.storage_offset() + span_count(tensor)) * tensor.itemsize
    if tensor.numel() and end_bytes > tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed or shrunk")


def _has_dense_rows(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.shape[1] <= 1


def _input(name: str, matrix: Tensor) -> Tensor:
    check_matrix(name, matrix)
    _check_storage(name, matrix)
    if _has_dense_rows(matrix):
        return matrix
    return _like(matrix, len(matrix)).copy_(matrix)


def _like(matrix: Tensor, rows: int) -> Tensor:
    return _buffers.empty(rows, matrix.shape[1], matrix.dtype)


def _output(out: Tensor | None, source: Tensor, rows: int) -> Tensor:
    """Where the kernel writes: into `out` itself if its layout allows."""
    if out is None or not _has_dense_rows(out):
        return _like(source, rows)
    check_shape("out", out, (rows, source.shape[1]))
    return _input("out", out)


def _struct(matrix: Tensor) -> tuple[int, int, int, int, int]:
    rows, columns = matrix.shape
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], rows, columns, matrix.stride(0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def empty_routing(logits: Tensor, rules: Rules) -> tuple[Tensor, ...]:
    """The arrays of ebb_moe_routing."""
    tokens, experts = logits.shape
    return (
        logits.new_empty(tokens, rules.topk, dtype=torch.int64),
        logits.new_empty(tokens, rules.topk, dtype=torch.float32),
        logits.new_empty(tokens, rules.topk, dtype=torch.bool),
        logits.new_empty(experts, dtype=torch.int64),
        logits.new_empty(experts, dtype=torch.int64),
        logits.new_empty(tokens if rules.fix_router else 0, rules.topk, dtype=torch.int64),
    )


def route(logits: Tensor, bias: Tensor | None, rules: Rules) -> tuple[Tensor, ...]:
    logits = _input("logits", logits)
    experts = logits.shape[1]
    if bias is not None:
        bias = _array("expert_bias", bias, torch.float32, experts)
    router = rules.as_struct(experts, _address(bias))
    _native.moe_check_router(router)
    results = empty_routing(logits, rules)
    _native.moe_route(router, _struct(logits), tuple(map(Tensor.data_ptr, results)))
    return results


def route_backward(
    grad_weights: Tensor, logits: Tensor, choices: Tensor, kept: Tensor, score: int, scale: float
) -> Tensor:
    logits = _input("logits", logits)
    tokens, experts = logits.shape
    topk = choices.shape[-1]
    choices = _array("indices", choices, torch.int64, tokens, topk)
    kept = _array("kept", kept, torch.bool, tokens, topk)
    grad_weights = _array("grad_weights", grad_weights, torch.float32, tokens, topk)
    grad_logits = _like(logits, tokens)
    _native.moe_route_backward(
        Rules(topk, score, scaling_factor=scale).as_struct(experts, 0),
        _struct(logits),
        (choices.data_ptr(), 0, kept.data_ptr(), 0, 0, 0),
        grad_weights.data_ptr(),
        _struct(grad_logits),
    )
    return grad_logits


def sort(
    indices: Tensor, kept: Tensor, rows_per_expert: Tensor, num_rows: int | None
) -> tuple[Tensor, Tensor]:
    tokens, topk = indices.shape
    experts = len(rows_per_expert)
    indices = _array("indices", indices, torch.int64, tokens, topk)
    kept = _array("kept", kept, torch.bool, tokens, topk)
    rows_per_expert = _array("rows_per_expert", rows_per_expert, torch.int64, experts)
    if num_rows is None:
        # Bounded, so that the kernel gets to name an absurd count.
        num_rows = int(rows_per_expert.clamp(0, tokens * topk).sum())
    row_tokens, slot_rows = indices.new_empty(num_rows), indices.new_empty(tokens, topk)
    _native.moe_sort(
        (indices.data_ptr(), 0, kept.data_ptr(), 0, rows_per_expert.data_ptr(), 0),
        (tokens, experts, topk, num_rows, row_tokens.data_ptr(), slot_rows.data_ptr()),
    )
    return row_tokens, slot_rows


def permute(tokens: Tensor, row_tokens: Tensor, out: Tensor | None = None) -> Tensor:
    tokens = _input("tokens", tokens)
    row_tokens = _array("row_tokens", row_tokens, torch.int64, len(row_tokens))
    rows = _output(out, tokens, len(row_tokens))
    _native.moe_permute(_struct(tokens), row_tokens.data_ptr(), _struct(rows))
    return deliver(rows, out)


def permute_backward(grad_rows: Tensor, row_tokens: Tensor, num_tokens: int) -> Tensor:
    grad_rows = _input("grad_rows", grad_rows)
    row_tokens = _array("row_tokens", row_tokens, torch.int64, len(grad_rows))
    grad_tokens = _like(grad_rows, num_tokens)
    _native.moe_permute_backward(_struct(grad_rows), row_tokens.data_ptr(), _struct(grad_tokens))
    return grad_tokens


def _slots(slot_rows: Tensor, weights: Tensor | None, tokens: int) -> tuple[Tensor, Tensor | None]:
    topk = slot_rows.shape[-1]
    if weights is not None:
        weights = _array("weights", weights, torch.float32, tokens, topk)
    return _array("slot_rows", slot_rows, torch.int64, tokens, topk), weights


def unpermute(
    rows: Tensor, slot_rows: Tensor, weights: Tensor | None, out: Tensor | None = None
) -> Tensor:
    rows = _input("rows", rows)
    slot_rows, weights = _slots(slot_rows, weights, len(slot_rows))
    tokens = _output(out, rows, len(slot_rows))
    _native.moe_unpermute(
        _struct(rows), slot_rows.data_ptr(), _address(weights), slot_rows.shape[1], _struct(tokens)
    )
    return deliver(tokens, out)


def unpermute_backward(
    grad_tokens: Tensor,
    rows: Tensor | None,
    slot_rows: Tensor,
    weights: Tensor | None,
    num_rows: int,
) -> tuple[Tensor, Tensor]:
    grad_tokens = _input("grad_tokens", grad_tokens)
    slot_rows, weights = _slots(slot_rows, weights, len(grad_tokens))
    topk = slot_rows.shape[1]
    grad_rows = _like(grad_tokens, num_rows)
    grad_weights = slot_rows.new_empty(
        0 if rows is None else len(slot_rows), topk, dtype=torch.float32
    )
    rows = grad_rows if rows is None else _input("rows", rows)
    _native.moe_unpermute_backward(
        _struct(grad_tokens),
        _struct(rows),
        slot_rows.data_ptr(),
        _address(weights),
        topk,
        _struct(grad_rows),
        grad_weights.data_ptr(),
    )
    return grad_rows, grad_weights
