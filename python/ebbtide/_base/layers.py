"""Reads a model's structure: its layers, their MLPs, and the tensors that each module uses."""

import enum
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from . import torch_private

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_KNOWN_PACKAGES = {"torch", "transformers", "ebbtide"}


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


def runs_unknown_code(module: nn.Module) -> bool:
    """Whether its own forward or hooks may do anything, such as write to a weight with no trace."""
    tables = torch_private.forward_hooks(module)
    code = [module.forward, *(hook for table in tables for hook in table.values())]
    homes = (str(getattr(inspect.unwrap(part), "__module__", "")) for part in code)
    return not {home.partition(".")[0] for home in homes} <= _KNOWN_PACKAGES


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


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, in order."""
    return list(_layers_in(model))


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    children = list(filter(_has_parameters, module.children()))
    if isinstance(module, _CONTAINERS) and children:
        # A Sequential may also hold an embedding and a head: its layers are the commonest kind.
        kinds = [type(child) for child in children]
        kind = max(kinds, key=kinds.count)
        if isinstance(module, nn.ModuleList):
            yield from children
            return
        if kinds.count(kind) > 1:
            yield from (child for child in children if type(child) is kind)
            return
    for child in children:
        yield from _layers_in(child)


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


def named_in(layer: nn.Module, name: str) -> list[nn.Module]:
    """The submodules whose name, or whose last whole parts of it, are `name`."""
    return [module for path, module in layer.named_modules() if f".{path}".endswith(f".{name}")]
