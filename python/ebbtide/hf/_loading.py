"""Puts the weights of a Trainer's checkpoint into the model, whatever their names and layout."""

import copy
import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .._checkpoint import _progress, _restore, _storage_errors
from .._checkpoint.folder import Entry, Manifest
from .._checkpoint.meeting import Meeting
from .._checkpoint.model_state import ModelState
from .._checkpoint.restore import ModelRestorer, listed, mismatch
from .._checkpoint.saved import SavedPart
from .._checkpoint.stream import copy_in_slices
from .._checkpoint.tensor_file import DTYPES, Seal, Spec, TensorFile, parsing
from .._checkpoint.tree import Stored, identity
from .._pager import recovery
from . import _seals
from ._conversion import Conversion

#: None for what is no dense tensor.
Specs = dict[str, Spec | None]

_logger = logging.getLogger(__name__)


def verified_seals(folder: Path) -> _seals.Seals:
    """Raises StorageError if a file does not match its checksums."""
    with _storage_errors("load a model from", folder):
        seals = _seals.read(folder)
        with _progress("Checking", sum(seal.data_bytes for seal in seals.files)) as advance:
            for seal in seals.files:
                TensorFile(folder, seal).verify(advance)
    return seals


def load_version_1(folder: Path, seal: Seal, model: nn.Module) -> None:
    recovery.finish_or_abandon_updates()
    state = ModelState(model)
    with _storage_errors("load a model from", folder):
        _restore([ModelRestorer(_saved_part(folder, seal), state)], state, seal.data_bytes)


def load(folder: Path, model: nn.Module) -> bool:
    """Returns False, having changed nothing, for files that the stock Trainer loads rightly."""
    with _storage_errors("load a model from", folder):
        seals = _seals.read(folder)
        sealed = {seal.name: seal for seal in seals.files}
        files = _weight_files(folder, sealed)
        if not files:
            return False
        parts = [_saved_part(folder, sealed[file]) for file in files if file in sealed]
        is_ours = len(parts) == len(files)
        specs = _sealed_specs(parts) if is_ours else _specs([folder / file for file in files])
        recovery.finish_or_abandon_updates()
        state = model.state_dict()
        conversion = max(_conversions(model, state), key=functools.partial(_fit, specs))
        if not is_ours and conversion.changes_nothing:
            return False
        if is_ours and (differing := sorted(state.keys() ^ set(seals.entries))):
            raise mismatch(folder, "model", f"only one of them has {listed(differing)}")
        conversion.check_reversible()
        targets = conversion.converted()
        if unfilled := _unfilled(folder, targets, specs):
            _logger.warning(f"The checkpoint in '{folder}' lacks {listed(unfilled)}.")
            conversion.fill()  # a weight may be stored in part
        if is_ours and all(s.dtype == targets[n].dtype for n, s in _shared(specs, targets)):
            state |= _stream(parts, model, conversion)
        else:
            _copy([folder / file for file in files], conversion)
        model.load_state_dict(state)  # for its hooks, and for extra state
    return True


def _weight_files(folder: Path, sealed: dict[str, Seal]) -> list[str]:
    """An earlier save to the same folder may have left the other form behind."""
    single = [SAFE_WEIGHTS_NAME] if (folder / SAFE_WEIGHTS_NAME).is_file() else []
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if SAFE_WEIGHTS_NAME in sealed or not index.is_file():
        return single
    with parsing(index):
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return single if single and not sealed.keys() >= set(shards) else shards


def _sealed_specs(parts: list[SavedPart]) -> Specs:
    entries = (entry for part in parts for entry in part.merged_state().items())
    return {name: value.spec if isinstance(value, Stored) else None for name, value in entries}


def _specs(paths: list[Path]) -> Specs:
    specs: Specs = {}
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.offset_keys():
                stored = file.get_slice(name)
                dtype = DTYPES.get(stored.get_dtype())
                specs[name] = Spec(tuple(stored.get_shape()), dtype) if dtype else None
    return specs


def _conversions(model: nn.Module, state: dict[str, Any]) -> Iterator[Conversion]:
    """A model undoes the conversions that loaded it. The one that was saved may have had others."""
    if isinstance(model, PreTrainedModel):
        from_config: Any = copy.copy(model)
        from_config._weight_conversions = None
        for each in (model, from_config):
            yield Conversion(functools.partial(revert_weight_conversion, each), state)
    yield Conversion(dict, state)


def _shared(specs: Specs, targets: dict[str, Any]) -> Iterator[tuple[str, Spec]]:
    """The stored tensors that have a place of a fixed shape."""
    for name, spec in specs.items():
        if spec and isinstance(targets.get(name), torch.Tensor) and "_extra_state" not in name:
            yield name, spec


def _fit(specs: Specs, conversion: Conversion) -> int:
    outline = conversion.outline
    return sum(spec.shape == outline[name].shape for name, spec in _shared(specs, outline))


def _unfilled(folder: Path, targets: dict[str, Any], specs: Specs) -> list[str]:
    """A subclass may save less than the model has, or more. Both at once is a misfit."""
    for name, spec in _shared(specs, targets):
        if spec.shape != targets[name].shape:
            here = Spec.of(targets[name])
            raise mismatch(folder, "model", f"'{name}' is {spec} there, and {here} in the model")
    tensors = {name: value for name, value in targets.items() if isinstance(value, torch.Tensor)}
    filled = {identity(tensor) for name, tensor in tensors.items() if name in specs}
    unfilled = [name for name, tensor in tensors.items() if identity(tensor) not in filled]
    unplaced = [name for name in specs if name not in targets]
    if unfilled and unplaced:
        raise mismatch(folder, "model", f"it lacks {listed(unfilled)}, and has {listed(unplaced)}")
    return unfilled


def _stream(parts: list[SavedPart], model: nn.Module, conversion: Conversion) -> dict[str, Any]:
    """Returns the entries that are not read in place, such as extra state."""
    state, targets = ModelState(model), conversion.converted()
    restorers = [ModelRestorer(part, state, targets) for part in parts]
    names = [name for restorer in restorers for name in restorer.names]
    filled = [target for restorer in restorers for target in restorer.targets()]
    values: dict[str, Any] = {}
    with (
        _progress("Loading", sum(target.nbytes for target in filled)) as advance,
        recovery.overwriting([*filled, *conversion.sources(names)], state.parameters),
    ):
        for restorer in restorers:
            values |= restorer.read(advance)
        conversion.write_back(names)
    return {name: value for name, value in values.items() if value is not targets[name]}


def _copy(paths: list[Path], conversion: Conversion) -> None:
    """Casts, as `load_state_dict` does."""
    targets, names = conversion.converted(), []
    for path in paths:
        for name in filter(targets.__contains__, _specs([path])):
            with safetensors.safe_open(path, "pt") as file:  # closing it drops the file's pages
                copy_in_slices(targets[name], file.get_tensor(name))
            names.append(name)
    conversion.write_back(names)


def _saved_part(folder: Path, seal: Seal) -> SavedPart:
    return SavedPart(folder, Manifest(entries=[Entry("model", seal)]), "model", Meeting())
