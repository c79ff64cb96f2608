"""Puts into words what could not move, with the names that the user's models give it."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base import torch_private
from .._base.sizes import format_size
from .._base.tensors import inner_tensors

_MOST_NAMED = 3
# A block may be padded by so much.
_PADDING = 1.125


class _Kind(enum.IntEnum):
    """ebb_role, and EBB_MADE_BETWEEN_PASSES"""

    ACTIVATION = 0
    PARAMETER = 1
    GRADIENT = 2
    OPTIMIZER = 3
    KEPT = 4


_TOTALS = {
    _Kind.ACTIVATION: "activations and other results of the pass",
    _Kind.PARAMETER: "weights in use",
    _Kind.GRADIENT: "gradients",
    _Kind.OPTIMIZER: "optimizer state and scratch",
    _Kind.KEPT: "tensors that your code keeps",
}


class _Culprit(NamedTuple):
    kind: _Kind
    words: str
    size_bytes: int


class Blame:
    """`counts` are the scheduler's. Its keys are the ids of modules and of weights."""

    def __init__(self, counts: Any, budget_bytes: int, models: Iterable[nn.Module]) -> None:
        total_bytes, self._other_bytes, self._grown_bytes, kind_bytes, largest = counts
        self._budget_bytes, self._lack_bytes = budget_bytes, total_bytes - budget_bytes
        self._totals: dict[_Kind, int] = dict(zip(_Kind, kind_bytes, strict=True))
        self._names: dict[int, str] = {}
        self._heads: set[int] = set()
        self._weight_sizes: dict[str, set[int]] = {}
        with torch_private.no_torch_function():
            # The largest last, since its names for a shared part are the whole ones.
            for model in sorted(models, key=lambda model: len(list(model.modules()))):
                self._learn_names(model)
        self._logits_bytes = sum(
            size for kind, key, size in largest if kind == _Kind.ACTIVATION and key in self._heads
        )
        self._largest = [self._culprit(_Kind(kind), *rest) for kind, *rest in largest if rest[1]]

    def _learn_names(self, model: nn.Module) -> None:
        modules = model.named_modules()
        self._names |= {id(module): name or type(module).__name__ for name, module in modules}
        find_head = getattr(model, "get_output_embeddings", None)  # of transformers' models
        if find_head and isinstance(head := find_head(), nn.Module):
            self._heads |= set(map(id, (head, *head.parameters())))
        for name, weight in [*model.named_parameters(), *model.named_buffers()]:
            self._names |= dict.fromkeys(map(id, (weight, *inner_tensors([weight]))), name)
            if not torch.nn.parameter.is_lazy(weight):
                self._weight_sizes[name] = {weight.numel() * n for n in (weight.itemsize, 2, 4)}

    def _culprit(self, kind: _Kind, key: int, size_bytes: int) -> _Culprit:
        name = self._names.get(key)
        if kind is _Kind.ACTIVATION and (weight := self._large_weight_like(size_bytes, name)):
            self._totals[kind] -= size_bytes
            self._totals[_Kind.GRADIENT] += size_bytes
            return _Culprit(_Kind.GRADIENT, f"a gradient or a copy of {weight}", size_bytes)
        words = {
            _Kind.ACTIVATION: f"a result near {name}" if name else "a result of the pass",
            _Kind.PARAMETER: name or "a weight",
            _Kind.GRADIENT: f"the gradient of {name or 'a weight'}",
            _Kind.OPTIMIZER: "a tensor of the optimizer's",
            _Kind.KEPT: "a tensor that was made between steps",
        }
        return _Culprit(kind, words[kind], size_bytes)

    def _large_weight_like(self, size_bytes: int, near: str | None) -> str | None:
        """A gradient has no role until it is complete, so only its size gives it away."""
        if 8 * size_bytes < self._lack_bytes:
            return None
        alike = [
            name
            for name, sizes in self._weight_sizes.items()
            if any(size <= size_bytes <= size * _PADDING for size in sizes)
        ]
        nearby = (name for name in alike if name == near or name.rpartition(".")[0] == near)
        return next(nearby, alike[0] if alike else None)

    def __str__(self) -> str:
        return " ".join([*self._facts(), *self._advice()])

    def _facts(self) -> Iterator[str]:
        totals = sorted(self._totals.items(), key=lambda item: -item[1])
        if parts := [f"{format_size(size)} of {_TOTALS[kind]}" for kind, size in totals if size]:
            yield f"The tensors that could not move were {', '.join(parts)}."
        if named := self._largest[:_MOST_NAMED]:
            parts = [f"{each.words} ({format_size(each.size_bytes)})" for each in named]
            yield f"The largest: {', '.join(parts)}."

    def _advice(self) -> Iterator[str]:
        """Only what could make up most of the lack."""
        totals, least_bytes = self._totals, max(self._lack_bytes * 3 // 4, 1)
        is_hopeless = self._other_bytes > self._budget_bytes
        if is_hopeless or self._grown_bytes >= least_bytes:
            yield (
                f"{format_size(self._other_bytes)} is outside PyTorch's large tensors, of which "
                f"{format_size(self._grown_bytes)} came after the session opened: libraries, and "
                "Python objects such as a dataset."
            )
        if is_hopeless:
            return
        if totals[_Kind.ACTIVATION] >= least_bytes:
            if 2 * self._logits_bytes >= totals[_Kind.ACTIVATION]:
                yield (
                    "Most of that is logits, which ebbtide.hf.chunk_loss(model) or "
                    "`ebbtide run --chunk-loss` would compute in slices."
                )
            yield (
                "A smaller micro-batch would need less, and so would keeping fewer results of the "
                "pass, such as a cache or hidden states."
            )
        if totals[_Kind.KEPT] >= least_bytes:
            yield "Free the tensors that your code no longer needs."
        if totals[_Kind.PARAMETER] + totals[_Kind.GRADIENT] >= least_bytes:
            yield "A module's own weights must fit together with their gradients."
