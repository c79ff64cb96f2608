"""A memory budget for the whole process."""

import atexit
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torch import nn

from . import _native
from ._base.errors import Error
from ._base.folders import PathName, swap_folders, warn_of_network_folders
from ._base.ranks import is_dtensor, local
from ._base.sizes import check_count, parse_budget, parse_size
from ._base.tensors import RAM, Activity, Role
from ._cpu import allocator
from ._cpu.memory import CpuMemory
from ._device.memory import DeviceMemory
from ._hooks import lightning, parallel
from ._hooks.recompute import Recomputer
from ._hooks.tracker import Tracker
from ._pager import paging, recovery
from ._pager.memory import Memory
from ._pager.policy import PLANNED, Policy, Size, place
from ._trace.advice import with_advice
from ._trace.file import write_trace
from ._trace.picture import write_picture
from ._trace.report import Report
from ._trace.trace import unpacked

_EXIT_BYTES = 96 << 20
_ENGINES = {"auto": 0, "io_uring": 1, "threads": 2}


class Session:
    """Keeps the process within a memory budget, by moving tensors to disk behind the computation.

    Open it before a large model is built. One can be open at a time, and it stays open until
    `close()` or the end of its `with` block. Outside such a block, a new session closes the old
    one with a warning, so that a notebook's cell can be run again.

    Args:
        memory: The most that the whole process may hold: bytes, or text such as "2GiB" or "80%".
            The default is 80% of what is available.
        path: The folder for swap space, or several to stripe over. The default is in the user's
            cache folder.
        device_memory: The most that PyTorch may reserve on the current GPU or NPU: bytes, or
            text such as "20GiB" or "80%". `attach` then moves a model that is on the CPU there.
        margin: The part of each budget kept free for what grows between two hooks.
        io_engine: "auto", "io_uring" or "threads".
        io_block_size: The largest single transfer.
        io_depth: Transfers in flight, for each folder.
        io_threads: Workers of the thread engine.
    """

    _latest: ClassVar["Session | None"] = None
    _in_with_block = False
    #: It is that of `ebbtide run`.
    _is_for_script = False

    def __init__(
        self,
        memory: Size | None = None,
        *,
        path: PathName | Sequence[PathName] | None = None,
        device_memory: Size | None = None,
        margin: Size | None = None,
        io_engine: Literal["auto", "io_uring", "threads"] = "auto",
        io_block_size: Size | None = None,
        io_depth: int | None = None,
        io_threads: int | None = None,
    ) -> None:
        if io_engine not in _ENGINES:
            raise ValueError(f"io_engine must be one of {list(_ENGINES)}; it is {io_engine!r}")
        if Session._latest and Session._latest._is_for_script and paging.pager:
            raise Error(
                "this program opens a session of its own, and `ebbtide run` has opened one "
                "already: start it with python instead, or take its Session out"
            )
        folders = self._folders = swap_folders(path)
        budget_bytes = parse_budget(memory)
        margin_bytes = (
            PLANNED if margin is None else parse_size(margin, name="margin", allow_zero=True)
        )
        disk = (
            tuple(map(os.fsencode, folders)),
            _ENGINES[io_engine],
            0 if io_block_size is None else parse_size(io_block_size, name="io_block_size"),
            _count_or_default("io_depth", io_depth),
            _count_or_default("io_threads", io_threads),
        )
        self._device_options: dict[str, Any] = {"margin_bytes": margin_bytes, "disk": disk}
        self._close_forgotten()
        if not paging.pager:
            _native.close_session()  # if Ctrl-C cut an opening or a closing short
        if empty_cache := getattr(sys.modules.get("ebbtide.moe"), "empty_cache", None):
            empty_cache()
        _native.open_session(budget_bytes, margin_bytes, disk)
        try:
            _warn_of_set_up(folders)  # which raises, if warnings are errors
            self._hook(
                CpuMemory()
                if device_memory is None
                else DeviceMemory(device_memory, **self._device_options)
            )
        except BaseException:
            _native.close_session()
            raise
        lightning.stream_checkpoints()
        self._final_report: Report | None = None
        Session._latest = self

    def _hook(self, memory: Memory) -> None:
        self._memory: Memory = memory
        self._tracker: Tracker = Tracker(memory)
        paging.pager = self._tracker
        self._recomputer = Recomputer(self._tracker.recomputation, self._tracker.hooks)

    def _may_add_device(self) -> bool:
        is_open = paging.pager is self._tracker
        return is_open and isinstance(self._memory, CpuMemory) and not self._tracker.is_in_pass()

    def _add_device(self, device_memory: Size) -> None:
        """From now on it is as if the session had opened with this. Nothing may be attached."""
        earlier = self._tracker
        recovery.finish_changes()
        self._memory.begin(Activity.IDLE)
        memory = DeviceMemory(device_memory, **self._device_options)
        earlier.remove()
        self._hook(memory)
        self._tracker.steps.has_optimizer = earlier.steps.has_optimizer

    @staticmethod
    def _close_forgotten() -> None:
        latest = Session._latest
        if latest and paging.pager is latest._tracker and not latest._in_with_block:
            message = "Closing the session that was still open: attach again what you go on using."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            latest.close()

    def __enter__(self) -> Self:
        self._in_with_block = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def attach(
        self,
        model: parallel.Model,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        """Put a model, and its optimizer's state, under the budget. Use both as before.

        In a pipeline, `model` is this rank's stage, or the list of its stages.
        """
        self._check_open()
        chunks, stages = parallel.chunks_and_stages(model)
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be an ebbtide.Policy, not {type(policy).__name__}")
        memory, tracker, whole = self._memory, self._tracker, nn.ModuleList(chunks)
        for chunk in chunks:
            parallel.check_supported(chunk)
            memory.check_model(chunk)
            tracker.models.add(chunk)
        memory.wake()
        tracker.finish_updates()
        self._place(policy and parallel.for_pipeline(policy, len(chunks), stages), chunks)
        tracker.graphs.hook(whole.modules())
        for stage in stages:
            parallel.follow_stage(tracker, stage, tracker.hooks)

        memory.begin(Activity.IDLE, True)
        memory.adopt([*whole.parameters(), *whole.buffers()], Role.PARAMETER)
        memory.keep(map(local, filter(is_dtensor, whole.parameters())))
        for weight in filter(memory.is_movable, whole.parameters()):
            tracker.backward.watch(weight)
        if optimizer is not None:
            memory.move_state(optimizer)
            tracker.steps.attach(optimizer)
        memory.vacate()

    def _place(self, policy: Policy | None, chunks: list[nn.Module]) -> None:
        placement = place(policy or Policy(), chunks)
        for module in (module for chunk in chunks for module in chunk.modules()):
            self._tracker.rules.pop(module, None)
        self._tracker.rules.update(placement.rules)
        for chunk in chunks:
            self._recomputer.choose(chunk, placement.recomputed, if_it_pays=placement.is_planned)
        self._tracker.recomputes_by_hand = self._recomputer.reruns_by_hand
        for moe_layer, level in placement.moe_levels.items():
            moe_layer.memory_level = level
        if policy is not None:
            self._memory.set_policy(policy)

    def fetch(self, *what: torch.Tensor | nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside a `with` block, keep these tensors, or the weights of these modules, in place: for
        code that takes their memory without PyTorch's knowledge."""
        self._check_open()
        tensors: list[torch.Tensor] = []
        for item in what:
            if not isinstance(item, torch.Tensor | nn.Module):
                raise TypeError(f"fetch takes tensors and modules, not {type(item).__name__}")
            tensors += item.parameters() if isinstance(item, nn.Module) else [item]
        return self._tracker.holding(tensors, write=True)

    def report(self) -> Report:
        """Memory, disk traffic and stalls so far; after `close()`, as they were then."""
        if self._final_report:
            return self._final_report
        report = self._tracker.models.with_causes(self._memory.report())
        return with_advice(report, self._memory.last_step, self._tracker.steps.optimizers)

    def save_trace(self, path: PathName) -> None:
        """Write the last step to a file that Perfetto opens and `ebbtide plan` predicts from."""
        self._check_open()
        step = unpacked(self._memory.last_step())
        if not step["knows_the_disk"]:  # too little has moved, and a prediction needs its rates
            *_, write_rate, read_rate = _native.examine_folder(os.fsencode(self._folders[0]))
            capacity_bytes, _, _, handling = step["tiers"][-1]
            step["tiers"][-1] = (capacity_bytes, read_rate, write_rate, handling)
        write_trace(step, path)

    def save_picture(self, path: PathName) -> None:
        """Draw the last step as SVG: memory by role against the budget, transfers, stalls."""
        self._check_open()
        write_picture(unpacked(self._memory.last_step()), path)

    def close(self) -> None:
        """End the budget and give up the swap space. The model and the optimizer keep working."""
        if paging.pager is not self._tracker:
            return
        with contextlib.suppress(Error):  # what is left is made once all is back in memory
            recovery.finish_changes()
        try:
            recovery.complete(self._let_go)
        finally:
            recovery.close_and_catch_up(self._memory.close, self._tracker.pending)

    def _let_go(self) -> None:
        self._final_report = self.report()
        Session._latest = None
        _detach()

    def _check_open(self) -> None:
        if paging.pager is not self._tracker:
            raise Error("this session is closed")


def _count_or_default(name: str, value: int | None) -> int:
    if value is None:
        return 0
    check_count(name, value, least=1, most=2**32 - 1)
    return value


def _warn_of_set_up(folders: list[str]) -> None:
    if failure := allocator.hook_failure():
        _warn_once(
            f"Ebbtide cannot serve PyTorch's allocations ({failure}). It will copy tensors "
            "instead, which is slower and needs a larger budget."
        )
    warn_of_network_folders(folders, stacklevel=3)
    if _native.report(RAM)["swap_in_memory"]:
        message = f"Swapping to {', '.join(folders)} saves nothing: a folder there is in memory."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _detach() -> None:
    if paging.pager:
        paging.pager.remove()
    paging.pager = None


def _make_room_for_exit() -> None:
    """As the libraries shut down, they page in code that has not run so far."""
    with contextlib.suppress(Error):
        _native.vacate(_EXIT_BYTES)


atexit.register(_make_room_for_exit)
os.register_at_fork(before=recovery.finish_changes, after_in_child=_detach)
