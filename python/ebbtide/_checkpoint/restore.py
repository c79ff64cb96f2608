"""Matches stored state with a model or an optimizer, and then puts it there.

Constructing a restorer checks the match and changes nothing. Only `restore` overwrites.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from .._base.errors import StorageError
from .._base.ranks import is_dtensor, local, spread_like
from .._base.tensors import contiguous_strides, plain_type
from .._pager import paging
from .model_state import ModelState
from .saved import SavedPart
from .shards import Box, local_box
from .stream import Progress, Target
from .tensor_file import Spec, TensorFile, parsing
from .tree import Stored, StoredSparse, check_storable, identity, replace_stand_ins, stand_ins


def describe_optimizer(optimizer: torch.optim.Optimizer, model: ModelState) -> dict[str, Any]:
    """What a state_dict does not say: whose it is, which parameter each number stands for, and
    for which of them another rank keeps the state."""
    groups = [
        [[model.name_of(tensor), str(Spec.of(tensor))] for tensor in group["params"]]
        for group in optimizer.param_groups
    ]
    kind = type(optimizer)
    description = {"class": _class_name(kind), "algorithm": _algorithm(kind), "parameters": groups}
    holds = getattr(optimizer, "_owns", lambda _: True)
    elsewhere = {index for index, tensor in enumerate(_parameters(optimizer)) if not holds(tensor)}
    return description | ({"elsewhere": elsewhere} if elsewhere else {})


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _class_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _algorithm(kind: type) -> str:
    """The nearest class of PyTorch's or ours, so that both AdamWs and their subclasses match."""
    for base in kind.__mro__:
        if base is torch.optim.Optimizer:
            break
        if base.__module__.startswith(("torch.optim.", "ebbtide")):
            return base.__name__
    return kind.__name__


class Restorer(ABC):
    """Knows which tensors receive each stored one."""

    def __init__(self, saved: SavedPart) -> None:
        self._saved = saved
        self._receivers: dict[Stored, torch.Tensor] = {}  # the first of each
        self._sources: dict[Hashable, Stored] = {}  # by the identity of a receiver
        self.files: dict[TensorFile, dict[str, list[Target]]] = {}

    @abstractmethod
    def restore(self, progress: Progress) -> None: ...

    def targets(self) -> list[torch.Tensor]:
        """All that `restore` fills."""
        lists = (targets for by_name in self.files.values() for targets in by_name.values())
        return [view for targets in lists for view, _ in targets]

    def _mismatch(self, cause: str) -> ValueError:
        return mismatch(self._saved.folder, self._saved.part, cause)

    def _check_ranks_agree(self, stored: Stored) -> None:
        if stored.differs_by_rank:
            raise self._mismatch(
                f"its {self._saved.world_size} ranks each hold a '{stored.name}' of their own. "
                "Load it on as many ranks, divided in the same way"
            )

    def _check_covered(self, stored: Stored, box: Box) -> None:
        if not stored.covers(box):
            raise self._mismatch(f"'{stored.name}' is sharded in another way there")

    def _aim(self, stored: Stored, receiver: torch.Tensor) -> Stored:
        """Make `receiver` receive `stored`, unless it receives another. Returns which it does."""
        if identity(receiver) in self._sources:
            return self._sources[identity(receiver)]
        box = local_box(receiver)
        self._check_covered(stored, box)
        self._sources[identity(receiver)] = stored
        self._receivers.setdefault(stored, receiver)
        for piece in stored.pieces:
            if (common := piece.box & box).count:
                view = common.within(box).of(local(receiver).detach())
                targets = self.files.setdefault(piece.file, defaultdict(list))
                targets[piece.name].append((view, common.within(piece.box)))
        return stored

    def _new_tensor(self, spec: Spec, strides: tuple[int, ...]) -> torch.Tensor:
        return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device="cpu")

    def _provide(self, stored: Stored) -> None:
        """Give `stored` a new tensor, if nothing receives it yet."""
        if stored not in self._receivers:
            shape = stored.spec.shape
            self._check_covered(stored, Box.whole(shape))
            order = stored.order or range(len(shape))
            strides = torch.empty_permuted(shape, tuple(order), device="meta").stride()
            self._aim(stored, self._new_tensor(stored.spec, strides))

    def _read(self, state: Any, progress: Progress) -> Any:
        """Fill every receiver. Returns `state` with those in place of its stand-ins."""
        for file, targets in self.files.items():
            file.read(targets, progress)
        with parsing(self._saved.folder):
            return replace_stand_ins(state, self._receivers.__getitem__)


class ModelRestorer(Restorer):
    """With `targets`, it fills those of them that were saved, in place of the model's state."""

    def __init__(
        self, saved: SavedPart, model: ModelState, targets: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(saved)
        self._model = model
        own = saved.own_state()
        self._stored = saved.merged_state() if own is None else own
        if targets is None:
            targets = model.values
            self._check_names()
        self.names = [name for name in targets if name in self._stored]
        self._new_state = {name: self._match(name, targets[name]) for name in self.names}
        for stored in stand_ins(self._new_state):
            self._provide(stored)

    def _check_names(self) -> None:
        if missing := [name for name in self._model.values if name not in self._stored]:
            raise self._mismatch(f"it lacks {listed(missing)}")
        if extra := [name for name in self._stored if name not in self._model.values]:
            raise self._mismatch(f"the model lacks {listed(extra)}")

    def _match(self, name: str, tensor: Any) -> Any:
        """The model's own tensor if the data can go straight into it, else the stored value."""
        stored = self._stored[name]
        if not isinstance(tensor, torch.Tensor) or name.rpartition(".")[2] == "_extra_state":
            return stored
        check_storable(tensor, name)
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"'{name}' was made in inference mode, and can be loaded only there")
        there, here = self._describe(stored), f"{'sparse ' * tensor.is_sparse}{Spec.of(tensor)}"
        if there != here:
            raise self._mismatch(f"'{name}' is {there} there, and {here} in the model")
        if tensor.is_sparse:
            return stored
        if name not in self._model.buffer_names:  # of those, as in DDP, the first rank's count
            self._check_ranks_agree(stored)
        if (source := self._aim(stored, tensor)) != stored:
            raise self._mismatch(f"'{name}' is tied to '{source.name}' in the model only")
        return tensor

    def _describe(self, stored: Any) -> str:
        if isinstance(stored, StoredSparse):
            return f"sparse {Spec(tuple(stored.shape), stored.values.spec.dtype)}"
        return str(stored.spec) if isinstance(stored, Stored) else "no tensor"

    def read(self, progress: Progress) -> dict[str, Any]:
        """Fills the tensors. Returns them, and the entries that are not read in place."""
        return dict(self._read(self._new_state, progress))

    def restore(self, progress: Progress) -> None:
        self._model.load(self.read(progress))


class OptimizerRestorer(Restorer):
    def __init__(
        self, saved: SavedPart, optimizer: torch.optim.Optimizer, model: ModelState
    ) -> None:
        super().__init__(saved)
        self._optimizer = optimizer
        present = describe_optimizer(optimizer, model)
        unwanted = present.get("elsewhere", set())
        self._state = self._stored_state(unwanted)
        with parsing(saved.folder):
            description = self._state.pop("optimizer")
            cause = _difference(description, present)
        if cause:
            raise self._mismatch(cause)
        with parsing(saved.folder):
            numbers = [n for group in self._state["param_groups"] for n in group["params"]]
            self._parameters = dict(zip(numbers, _parameters(optimizer), strict=True))
            self._same_class = description["class"] == present["class"]
            for index in unwanted:
                self._state["state"].pop(numbers[index], None)
            states = {number: dict(self._state["state"].get(number, {})) for number in numbers}
        for number, parameter in self._parameters.items():
            for key, stored in states[number].items():
                if isinstance(stored, Stored) and stored not in self._receivers:
                    self._check_ranks_agree(stored)
                    self._place(stored, key, parameter)
        for stored in stand_ins(self._state):
            self._provide(stored)

    def _stored_state(self, unwanted: set[int]) -> dict[str, Any]:
        """This rank's own, unless it needs state that the others kept."""

        def lacking(state: Mapping[str, Any]) -> set[int]:
            with parsing(self._saved.folder):
                return set(state["optimizer"].get("elsewhere", ())) - unwanted

        own = self._saved.own_state()
        if own is not None and not lacking(own):
            return own
        if set.intersection(*map(lacking, self._saved.states())):
            raise self._mismatch("it has only some ranks' share of the sharded state")
        return self._saved.merged_state()

    def _place(self, stored: Stored, key: str, parameter: torch.Tensor) -> None:
        """Load into the state that exists, so that it is never held twice. Else shard it as its
        parameter is."""
        present = self._optimizer.state.get(parameter, {}).get(key)
        if (
            isinstance(present, torch.Tensor)
            and plain_type(local(present)) is torch.Tensor
            and present.layout == torch.strided
            and 0 not in local(present).stride()
            and Spec.of(present) == stored.spec
        ):
            self._aim(stored, present)
        elif is_dtensor(parameter) and stored.spec.shape == parameter.shape:
            shape = tuple(local(parameter).shape)
            part = self._new_tensor(Spec(shape, stored.spec.dtype), contiguous_strides(shape))
            self._aim(stored, spread_like(part, parameter))

    def _new_tensor(self, spec: Spec, strides: tuple[int, ...]) -> torch.Tensor:
        return paging.blank(spec.shape, spec.dtype, strides=strides)

    def restore(self, progress: Progress) -> None:
        state = self._read(self._state, progress)
        # PyTorch casts state to its parameter's type, even NAdam's fp32 `mu_product` to bf16.
        # Only the state of another class may need that.
        keep_types = getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)
        try:
            with keep_types(self._same_class):
                self._optimizer.load_state_dict(state)
        except KeyError as error:
            raise StorageError(f"'{self._saved.folder}' is damaged: it lacks {error}") from error
        if self._same_class:
            self._undo_casts(state["state"])

    def _undo_casts(self, loaded: Mapping[Any, Any]) -> None:
        """For the releases of PyTorch that cannot be told to keep the types."""
        for number, parameter in self._parameters.items():
            for key, ours in loaded.get(number, {}).items():
                theirs = self._optimizer.state[parameter].get(key)
                both = isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)
                if both and theirs.dtype != ours.dtype:
                    self._optimizer.state[parameter][key] = ours.to(theirs.device)


def _difference(there: Mapping[str, Any], here: Mapping[str, Any]) -> str | None:
    if there["algorithm"] != here["algorithm"]:
        return f"it was saved from {there['algorithm']}, not {here['algorithm']}"
    sizes = [[len(group) for group in side["parameters"]] for side in (there, here)]
    if sizes[0] != sizes[1]:
        return f"its groups have {sizes[0]} parameters, not {sizes[1]}"
    for group, pair in enumerate(zip(there["parameters"], here["parameters"], strict=True)):
        for index, (stored, present) in enumerate(zip(*pair, strict=True)):
            if stored != present:
                was, now = (f"{name or 'unnamed'} ({spec})" for name, spec in (stored, present))
                return f"parameter {index} of group {group} is {was} there, not {now}"
    return None


def mismatch(folder: Path, part: str, cause: str) -> ValueError:
    return ValueError(f"the checkpoint in '{folder}' does not fit the {part}: {cause}")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more
