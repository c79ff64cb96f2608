"""Reads a model's structure: its layers, their MLPs, and the tensors that each module uses."""

import enum
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import torch_private

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# transformers wraps some of its functions in modules of `kernels`.
_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "ebbtide"}
#: The name of our experts in transformers' interface.
EXPERTS_IMPLEMENTATION = "ebbtide"


class Swap(enum.Enum):
    PLANNED = enum.auto()
    ALWAYS = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True, slots=True)
class Rule:
    """What happens to the activations that are saved inside a module."""

    swap: Swap = Swap.PLANNED
    smallest_bytes: int = 0
    is_layer: bool = False


def home_of(function: Any) -> str:
    """The name of the Python module that defines it."""
    function = inspect.unwrap(function)
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_known_code(function: object) -> bool:
    return home_of(function).partition(".")[0] in _KNOWN_PACKAGES


_is_known_method = functools.lru_cache(1024)(is_known_code)


def runs_unknown_code(module: nn.Module) -> bool:
    """Whether its own forward or hooks may do anything, such as write to a weight with no trace."""
    before, after = torch_private.forward_hooks(module)
    if not (before or after or "forward" in vars(module)):
        return not _is_known_method(type(module).forward)
    return not all(map(is_known_code, (module.forward, *before.values(), *after.values())))


def pages_itself(module: nn.Module) -> bool:
    """Whether its forward holds its weights, part by part."""
    attributes = vars(module)
    if "has_gate" in attributes:  # transformers' experts
        chosen = getattr(attributes.get("config"), "_experts_implementation", None)
        return chosen == EXPERTS_IMPLEMENTATION
    return getattr(module, "_ebbtide_pages_itself", False)


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers that a module's forward uses itself, not through a child."""
    # These two of PyTorch's layers hand their children's weights to one fused operator.
    if isinstance(module, nn.MultiheadAttention) or (
        isinstance(module, nn.TransformerEncoderLayer) and not module.training
    ):
        return list(module.parameters())
    tensors = [*torch_private.parameters(module).values(), *torch_private.buffers(module).values()]
    for child in torch_private.children(module).values():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            tensors += torch_private.parameters(child).values()
    return [tensor for tensor in tensors if tensor is not None]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def find_layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, in order."""
    children = list(filter(_has_parameters, module.children()))
    if isinstance(module, _CONTAINERS) and children:
        # A Sequential may also hold an embedding and a head: its layers are the commonest kind.
        kinds = [type(child) for child in children]
        kind = max(kinds, key=kinds.count)
        if isinstance(module, nn.ModuleList):
            return children
        if kinds.count(kind) > 1:
            return [child for child in children if type(child) is kind]
    return [layer for child in children for layer in find_layers(child)]


def find_mlp(layer: nn.Module) -> nn.Module | None:
    """The last child that widens and narrows again, or that holds the weights of many experts."""

    def is_mlp(module: nn.Module) -> bool:
        shapes = {tuple(parameter.shape) for parameter in module.parameters()}
        matrices = [shape for shape in shapes if len(shape) == 2 and shape[0] != shape[1]]
        # The gate and the widening matrix may be one, of twice the width.
        return any(len(shape) == 3 for shape in shapes) or any(
            {(b, a), (2 * b, a), (b, 2 * a)} & shapes for a, b in matrices
        )

    return next(filter(is_mlp, reversed(list(layer.children()))), None)


def named_in(layer: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """The submodules whose name, or whose last whole parts of it, are among `names`."""
    endings = tuple(f".{name}" for name in names)
    return [module for path, module in layer.named_modules() if f".{path}".endswith(endings)]
