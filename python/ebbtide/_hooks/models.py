"""The models that have been attached or have run. They give errors their names."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _native
from .._base import threads, torch_private
from .._base.compiled import Graphs
from .._base.errors import BudgetError
from .._base.tensors import RAM, Role, tensors_in
from .._pager import guard
from .._pager.memory import Memory
from .._trace.report import Report
from .blame import Blame
from .parallel import check_supported, is_fully_sharded


class Models:
    def __init__(
        self, memory: Memory, graphs: Graphs, watch_gradient: Callable[[torch.Tensor], None]
    ) -> None:
        self._memory, self._graphs, self._watch_gradient = memory, graphs, watch_gradient
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add(self, model: nn.Module) -> None:
        self._known.add(model)

    def meet(self, model: nn.Module) -> None:
        """It is about to run, and has not been attached."""
        if model not in self._known:
            with self._lock:
                if model not in self._known and self._page(model):
                    self._graphs.hook(part for part in model.modules() if part is not model)
                    self._known.add(model)

    def load_state(
        self,
        stock: Any,
        model: nn.Module,
        state_dict: Any,
        strict: bool = True,
        assign: bool = False,
    ) -> Any:
        """Either side may be mapped from a file, whose pages the copy would bring in for good."""
        if assign:
            self._known.discard(model)
        elif isinstance(state_dict, Mapping):
            with self._lock:
                self._page(model, state_dict.values())
        return stock(model, state_dict, strict, assign)

    def _page(self, model: nn.Module, others: Iterable[object] = ()) -> bool:
        """Tensors may get new memory, so this is put off while another thread is computing."""
        if not threads.others_are_asleep():
            return False
        check_supported(model)
        with torch_private.no_torch_function():
            if any(map(is_fully_sharded, model.modules())):
                self._memory.check_model(model)
                return True
            # `torch.func.functional_call` may have put any tensor in a weight's place.
            weights = [p for p in model.parameters() if isinstance(p, nn.Parameter)]
            rest = [t for t in tensors_in([*model.buffers(), *others]) if not t.requires_grad]
            unpaged = [t for t in (*weights, *rest) if not guard.is_guarded(t)]
            self._memory.adopt(unpaged, Role.PARAMETER, may_change_device=False)
            for weight in filter(self._memory.is_movable, weights):
                self._watch_gradient(weight)
        return True

    def _blame(self, *, on_device: bool) -> str:
        """What could not move when that memory was furthest over its budget."""
        if on_device:
            blame, report = self._memory.call(_native.blame), self._memory.call(_native.report)
        else:
            blame, report = _native.blame(RAM), _native.report(RAM)
        return str(Blame(blame, report["budget_bytes"], self._known))

    def with_causes(self, report: Report) -> Report:
        if report.device and report.device.overshoots:
            device = replace(report.device, overshoot_cause=self._blame(on_device=True))
            report = replace(report, device=device)
        if report.peak_bytes > report.budget_bytes:
            report = replace(report, overshoot_cause=self._blame(on_device=False))
        return report

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            causes = self._blame(on_device="device_memory" in str(error)), self._graphs.advice()
            raise BudgetError(" ".join(filter(None, (f"{error}.", *causes)))) from None
