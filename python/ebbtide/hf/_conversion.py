"""Converts weights between a model's layout and that of its published files, within the budget.

transformers renames, splits and joins some models' weights when it saves them, all in memory. Here
its conversion runs on tensors without data, which yields the list of copies that it would make.
Those are then made a slice at a time: in order to save, and backwards to load.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base import torch_private
from .._base.errors import Error
from .._base.tensors import Layout, is_ordinary
from .._checkpoint.stream import copy_in_slices
from .._pager import paging

_aten = torch.ops.aten


class _Step(NamedTuple):
    """`target` is a copy of `source`, or else the result of another operator."""

    target: Tensor
    source: Tensor | None
    operator: Any = None
    arguments: Any = ((), {})


class _Recorder(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor) or not result.is_meta:
            return result
        if func.is_view or torch_private.operator_name(func) == torch_private.UNSAFE_VIEW:
            return result
        if torch_private.schema(func).is_mutable:
            raise Error(f"this model's weights cannot be converted: that takes {func}")
        if func is _aten.clone.default:
            self.steps.append(_Step(result, args[0]))
        elif func in (_aten.cat.default, _aten.stack.default):
            parts, dim = args[0], args[1] if len(args) > 1 else 0
            stacks = func is _aten.stack.default
            places = (
                result.unbind(dim) if stacks else result.split([p.size(dim) for p in parts], dim)
            )
            self.steps += map(_Step, places, parts)
        else:
            self.steps.append(_Step(result, None, func, (args, kwargs or {})))
        return result


class _KeepingIndices(TorchFunctionMode):
    """A list of indices would go to the tensor's device, and so lose its values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = (torch.tensor(p, device="cpu") if isinstance(p, list) else p for p in parts)
            args = args[0], tuple(index)
        return func(*args, **kwargs or {})


class Conversion:
    """What `convert` makes of `state`. No data moves until a method says so."""

    def __init__(
        self, convert: Callable[[dict[str, Any]], dict[str, Any]], state: Mapping[str, Any]
    ) -> None:
        self._real: dict[int, Tensor] = {}  # by the storage of a tensor without data
        self._stand_ins = {name: self._stand_in(value) for name, value in state.items()}
        with _KeepingIndices(), _Recorder() as recorder:
            #: Its tensors have no data.
            self.outline: dict[str, Any] = convert(dict(self._stand_ins))
        self._steps = recorder.steps
        self._made = {torch_private.storage_id(step.target) for step in self._steps}

    @property
    def changes_nothing(self) -> bool:
        return not self._steps and self.outline.keys() == self._stand_ins.keys()

    def converted(self) -> dict[str, Any]:
        """Views of the state where that can be, and else paged tensors, empty until `fill`."""
        return {name: self._realize(value) for name, value in self.outline.items()}

    def fill(self) -> None:
        for step in self._steps:
            args, kwargs = self._realize(step.arguments)
            if "device" in kwargs:
                kwargs["device"] = torch.device("cpu")
            source = step.operator(*args, **kwargs) if step.operator else self._realize(step.source)
            copy_in_slices(self._realize(step.target), source)

    def check_reversible(self) -> None:
        for step in self._steps:
            if step.operator not in (None, _aten.index.Tensor, _aten.new_zeros.default):
                raise Error(
                    f"this model's weights cannot be loaded in place, since {step.operator} "
                    "converts them. Load them with from_pretrained"
                )

    def sources(self, names: Iterable[str]) -> list[Tensor]:
        """What `write_back` overwrites."""
        copies = (step.source for step in self._steps_behind(names) if step.source is not None)
        return [self._realize(source) for source in copies]

    def write_back(self, names: Iterable[str]) -> None:
        """Carries what was put into these converted tensors over to the state."""
        for step in self._steps_behind(names):
            if step.source is not None:
                copy_in_slices(self._realize(step.source), self._realize(step.target))
            else:
                (source, indices), _ = self._realize(step.arguments)
                _aten.index_put_(source, indices, self._realize(step.target).to(source.device))

    def _steps_behind(self, names: Iterable[str]) -> Iterator[_Step]:
        """Those that lead from the state to these converted tensors, from the last to the first."""
        values = [self.outline[name] for name in names]
        reached = {torch_private.storage_id(value) for value in values if isinstance(value, Tensor)}
        for step in reversed(self._steps):
            source = step.arguments[0][0] if step.operator is _aten.index.Tensor else step.source
            if source is not None and torch_private.storage_id(step.target) in reached:
                reached.add(torch_private.storage_id(source))
                yield step

    def _stand_in(self, value: Any) -> Any:
        if not is_ordinary(value):
            return value
        empty = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        self._real[torch_private.storage_id(empty)] = value.detach()
        return empty

    def _realize(self, values: Any) -> Any:
        return torch_private.tree_map_only(Tensor, self._real_view, values)

    def _real_view(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        base = self._real.get(torch_private.storage_id(tensor))
        if base is None:
            if torch_private.storage_id(tensor) not in self._made:
                raise Error("this model's weights cannot be converted: that takes unseen data")
            count = tensor.untyped_storage().nbytes() // tensor.itemsize
            base = self._real[torch_private.storage_id(tensor)] = paging.blank(
                (count,), tensor.dtype
            )
        _, shape, strides, offset = Layout.of(tensor)
        return base.as_strided(shape, strides, int(base.storage_offset()) + offset)
