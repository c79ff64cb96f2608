"""A model's state under the names that it has without its wrappers."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from .._base import torch_private
from .._base.ranks import is_dtensor
from .._hooks.parallel import Model, chunks_and_stages
from .tree import identity

_WRAPPED = "module"  # where DistributedDataParallel keeps the model


class ModelState:
    def __init__(self, model: Model) -> None:
        chunks, _ = chunks_and_stages(model)
        model = chunks[0] if len(chunks) == 1 else nn.ModuleList(chunks)
        self._model = model
        self._state = model.state_dict()
        self.parameters = list(model.parameters())
        self._own_names = {self._bare(name): name for name in self._state}
        self.values = {bare: self._state[name] for bare, name in self._own_names.items()}
        self._names: dict[Hashable, str] = {}
        for name, value in self.values.items():
            if isinstance(value, torch.Tensor) and value.numel():
                self._names.setdefault(identity(value), name)
        for name, parameter in model.named_parameters():
            # Where a rank's shard is empty, it has no address to be known by.
            if is_dtensor(parameter):
                self._names.setdefault(identity(parameter), self._bare(name))
        buffers = model.named_buffers(remove_duplicate=False)
        self.buffer_names = {self._bare(name) for name, _ in buffers}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(identity(tensor))

    def load(self, values: Mapping[str, Any]) -> None:
        self._state.update({self._own_names[name]: value for name, value in values.items()})
        # Runs the hooks and sets the extra state. PyTorch skips copying a tensor onto itself.
        self._model.load_state_dict(self._state)

    def _bare(self, name: str) -> str:
        module: nn.Module | None = self._model
        parts = []
        for part in name.split("."):
            is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel)
            if part != torch_private.COMPILED_CHILD and not (is_wrapper and part == _WRAPPED):
                parts.append(part)
            module = None if module is None else torch_private.children(module).get(part)
        return ".".join(parts)
