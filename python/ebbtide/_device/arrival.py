"""Takes a model and its optimizer's state to the device tensor by tensor, within the budgets."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from .._base import torch_private
from .._base.patches import replaced
from .._base.tensors import Role, is_plain
from .._base.torch_private import MODULE_CONVERSION
from .._pager.memory import Memory
from .vendors import is_on_device

Convert = Callable[[torch.Tensor], torch.Tensor]


class _Conversion:
    """What `Module.to` and its kin apply to each tensor, with room made for the result."""

    def __init__(self, convert: Convert, memory: Memory) -> None:
        self._convert, self._memory = convert, memory
        self._converted: torch.Tensor | None = None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        self.page(self._converted)  # the module has given it its new memory by now
        self._memory.vacate()
        self._converted = tensor
        return self._convert(tensor)

    def page(self, tensor: torch.Tensor | None) -> None:
        if isinstance(tensor, nn.Parameter) and is_on_device(tensor):
            self._memory.adopt([tensor], Role.PARAMETER, may_change_device=False)
            grad = tensor.grad
            if grad is not None and is_on_device(grad) and torch_private.view_base(grad) is None:
                self._memory.declare(grad, Role.GRADIENT, id(tensor))


def paging_converted_modules(memory: Memory) -> AbstractContextManager[object]:
    def apply(stock: Any, module: nn.Module, fn: Convert, recurse: bool = True) -> Any:
        conversion = fn if isinstance(fn, _Conversion) else _Conversion(fn, memory)
        result = stock(module, conversion, recurse)
        for parameter in module.parameters(recurse=False):
            conversion.page(parameter)
        if conversion is not fn:
            memory.vacate()
        return result

    return replaced(*MODULE_CONVERSION, apply)


def paging_loaded_state(memory: Memory) -> AbstractContextManager[object]:
    """A stock optimizer's `load_state_dict` takes each tensor to its parameter's device."""

    def convert(stock: Any, *args: Any, **kwargs: Any) -> Any:
        memory.vacate()
        value = stock(*args, **kwargs)
        if is_on_device(value):
            memory.adopt([value], Role.OPTIMIZER)
        return value

    return replaced(*torch_private.STATE_CONVERSION, convert)


def move_state(optimizer: torch.optim.Optimizer, moved: Container[int], move: Convert) -> None:
    """To where `load_state_dict` would have put it, had the parameters been moved before."""

    def follow(tensor: torch.Tensor) -> torch.Tensor:
        return move(tensor) if is_plain(tensor) else tensor

    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter) if id(parameter) in moved else None
            if isinstance(state, dict):
                for name in [name for name in state if name != "step" or counts_on_device]:
                    state[name] = torch_private.tree_map_only(torch.Tensor, follow, state[name])
