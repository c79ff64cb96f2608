"""Lets the stock Trainer, or a subclass, save what it always saves, but within the budget."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from transformers import modeling_utils

from .._checkpoint import _progress, _storage_errors, tensor_file
from .._checkpoint.tensor_file import Seal
from .._checkpoint.tree import Packed, identity
from .._device import pretrained, vendors
from .._pager import recovery
from . import _seals
from ._conversion import Conversion
from ._replacing import replaced

State = dict[str, Any]


@contextmanager
def streaming(folder: Path, model: nn.Module) -> Iterator[None]:
    """Inside, safetensors files are written as streams. Those in `folder` get checksums."""
    recovery.finish_updates()
    recovery.check_sound([*model.parameters(), *model.buffers()])
    written: dict[Path, Seal] = {}
    save_file = functools.partial(_save_file, written)
    with (
        replaced(modeling_utils, "remove_tied_weights_from_state_dict", _without_ties),
        replaced(modeling_utils, "revert_weight_conversion", _as_published),
        replaced(modeling_utils, "split_torch_state_dict_into_shards", _split_by_size),
        pretrained.without_copies(),
        replaced(modeling_utils, "safe_save_file", save_file),
        replaced(safetensors.torch, "save_file", save_file),
    ):
        yield
    folder = folder.resolve()
    inside = (path for path in written if path.is_relative_to(folder))
    files = [replace(written[path], name=str(path.relative_to(folder))) for path in inside]
    with _storage_errors("save a model to", folder):
        _seals.write(folder, _seals.Seals(files=files, entries=list(model.state_dict())))


def _without_ties(stock: Callable[..., State], state: State, model: nn.Module) -> State:
    """The stock function compares addresses, and copies the weights that share a storage."""
    tokens: dict[Hashable, torch.Tensor] = {}
    stand_ins = {
        name: tokens.setdefault(identity(value), torch.empty(1, device="cpu"))
        if isinstance(value, torch.Tensor)
        else value
        for name, value in state.items()
    }
    return {name: state[name] for name in stock(stand_ins, model)}


def _split_by_size(stock: Callable[..., Any], state: State, **options: Any) -> Any:
    """The stock function takes addresses, which would hold every weight on its device."""
    stand_ins = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, torch.Tensor) and vendors.is_on_device(value)
        else value
        for name, value in state.items()
    }
    return stock(stand_ins, **options)


def _as_published(stock: Callable[..., State], model: nn.Module, state: State) -> State:
    def convert(state: State) -> State:
        # Or `save_pretrained` would make them contiguous, all at once.
        return {name: tensor.contiguous() for name, tensor in stock(model, state).items()}

    conversion = Conversion(convert, state)
    conversion.fill()
    return conversion.converted()


def _save_file(
    written: dict[Path, Seal],
    stock: Callable[..., None],
    tensors: State,
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Another file takes the place of the old one, from which weights may be mapped."""
    try:
        path, packed = Path(filename), Packed(tensors)
    except TypeError:  # safetensors may know a type that we do not
        stock(tensors, filename, metadata)
        return
    size_bytes = sum(tensor.nbytes for tensor in packed.tensors.values())
    draft = path.with_name(f"{path.name}.draft")
    with _storage_errors("save a model to", path), _progress("Saving", size_bytes) as advance:
        draft.unlink(missing_ok=True)
        try:
            seal = tensor_file.write(draft, packed.tensors, packed.tree, advance, metadata)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    written[path.resolve()] = seal
