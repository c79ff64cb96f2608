"""Makes the result of a few elementwise operators again, from what autograd has saved anyway.

The node that made a tensor names its operator, and mostly holds that operator's inputs. An input
that it lacks may in turn come from such a node. None of the user's Python runs.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..._base import torch_private
from ..._base.tensors import Layout
from ..saved import SavedTensor

#: EBB_MOST_SOURCES
_MOST_SOURCES = 4
_MOST_OPERATORS = 3
# A weight or a constant may change before backward. One this much smaller is worth a copy.
_COPIED_SHARE = 16

_GELUS = {how: functools.partial(functional.gelu, approximate=how) for how in ("none", "tanh")}


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


#: By the name of the node: the function, and the names under which its inputs are saved.
_OPERATORS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "SiluBackward0": (functional.silu, ("self",)),
    "GeluBackward0": (None, ("self",)),
    "MulBackward0": (torch.mul, ("self", "other")),
    "ToCopyBackward0": (_itself, ("self",)),
}


class Narrow(NamedTuple):
    """The input of a cast to a wider type. Nobody has saved it, but the result gives it back."""

    layout: Layout
    fetch: Callable[[], torch.Tensor]


class Recipe(NamedTuple):
    function: Callable[..., torch.Tensor]
    #: Recipes, saved tensors, `Narrow` ones, copies and numbers.
    inputs: tuple[Any, ...]
    dtype: torch.dtype

    def parts(self) -> Iterator[Any]:
        """This recipe, and all inputs at any depth."""
        yield self
        for each in self.inputs:
            yield from each.parts() if type(each) is Recipe else (each,)

    def sources(self) -> list[SavedTensor]:
        return [part for part in self.parts() if type(part) is SavedTensor]

    def signature(self) -> tuple[object, ...]:
        """Equal for recipes that take the same time for each byte."""
        return tuple((part.function, part.dtype) for part in self.parts() if type(part) is Recipe)

    @property
    def narrow(self) -> Narrow | None:
        return self.inputs[0] if type(self.inputs[0]) is Narrow else None

    def scratch_bytes(self, result: Layout) -> int:
        """About what it allocates beside its result."""
        inner = (part for part in self.inputs if type(part) is Recipe)
        return sum(result._replace(dtype=part.dtype).size_bytes for part in inner)

    def with_tensors(self) -> "Recipe":
        """The same, with each saved tensor in memory."""
        return self._replace(inputs=tuple(map(_in_memory, self.inputs)))

    def run(self) -> torch.Tensor:
        inputs = [each.run() if type(each) is Recipe else each for each in self.inputs]
        return self.function(*inputs).to(self.dtype)


def _in_memory(value: Any) -> Any:
    if type(value) is Recipe:
        return value.with_tensors()
    if type(value) is Narrow:
        return value.fetch()
    return value.unpack(_itself) if type(value) is SavedTensor else value


def recipe_for(tensor: torch.Tensor) -> Recipe | None:
    """For a tensor that is no view."""
    node = tensor.grad_fn
    if type(node).__name__ not in _OPERATORS or torch_private.version(tensor):
        return None
    recipe = _widening(node, tensor) or _recipe_of(node, tensor, _MOST_OPERATORS)
    return recipe if recipe and len(recipe.sources()) <= _MOST_SOURCES else None


def _widening(node: Any, result: torch.Tensor) -> Recipe | None:
    if type(node).__name__ != "ToCopyBackward0" or result.dtype is not torch.float32:
        return None
    dtype = torch_private.result_dtype(*node.next_functions[0])
    if dtype not in (torch.bfloat16, torch.float16):
        return None
    narrow = Narrow(Layout.of(result)._replace(dtype=dtype), lambda: result.detach().to(dtype))
    return Recipe(_itself, (narrow,), result.dtype)


def _recipe_of(node: Any, result: torch.Tensor, depth: int) -> Recipe | None:
    function, names = _OPERATORS.get(type(node).__name__, (None, ()))
    if not names or depth == 0:
        return None
    inputs = []
    for index, name in enumerate(names):
        saved = torch_private.packed_by(node, name)
        if saved is None:
            saved = _recipe_of(node.next_functions[index][0], result, depth - 1)
        else:
            saved = _as_input(saved, result)
        if saved is None:
            return None
        inputs.append(saved)
    function = function or _GELUS[torch_private.gelu_approximation(node)]
    return Recipe(function, tuple(inputs), torch_private.result_dtype(node))


def _as_input(saved: object, result: torch.Tensor) -> object:
    if type(saved) is not SavedTensor:  # no hook sees a number, which PyTorch has wrapped
        is_number = type(saved) is torch.Tensor and saved.is_cpu and saved.dim() == 0
        return saved.item() if is_number else None  # type: ignore[attr-defined]
    if saved.device != result.device:
        return None
    if not saved.is_leaf:
        return saved
    leaf = saved.kept_leaf()
    is_small = leaf is not None and leaf.nbytes * _COPIED_SHARE <= result.nbytes
    return leaf.detach().clone() if is_small else None  # type: ignore[union-attr]
