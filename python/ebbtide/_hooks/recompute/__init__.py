"""Runs a module's forward again in backward, so that its activations need not be kept."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from ..._base.compiled import is_compiled, outside_graphs
from .call import call_recomputing
from .planned import PlannedRecomputation
from .snapshot import Snapshot

_Runner = Callable[[nn.Module, Callable[..., Any], Any, Any], Any]


class _Forward:
    """Stands in for a module's `forward`, which may be one that was set on the instance."""

    def __init__(self, module: nn.Module, run: _Runner) -> None:
        self._module, self._run = module, run
        self._was_set = "forward" in vars(module)
        self.__wrapped__: Callable[..., Any] = module.forward
        self._is_installed = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_installed or torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._run(self._module, self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        self._is_installed = False  # other code may have wrapped it meanwhile
        if vars(self._module).get("forward") is self:
            del self._module.forward
            if self._was_set:
                self._module.forward = self.__wrapped__


class Recomputer:
    """A session's recomputed modules.

    Their `forward` is replaced only while a module around them runs. At any other time the model
    is as the user left it, and can be patched, copied or pickled.
    """

    def __init__(self, planned: PlannedRecomputation, undo: ExitStack) -> None:
        self._planned = planned
        self._chosen: weakref.WeakKeyDictionary[nn.Module, _Runner] = weakref.WeakKeyDictionary()
        self._around: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: By the module whose call installed them.
        self._installed: dict[nn.Module, list[_Forward]] = {}
        self._undo, self._is_hooked = undo, False

    def choose(self, model: nn.Module, recomputed: list[nn.Module], *, if_it_pays: bool) -> None:
        """Of the modules in `model`, recompute exactly these, or those that a plan chooses."""
        chosen = {module for module in recomputed if not (if_it_pays and _communicates(module))}
        for module in model.modules():
            self._uninstall(module)
            self._chosen.pop(module, None)
            self._around.discard(module)
            if module in chosen:
                self._chosen[module] = self._planned.call if if_it_pays else call_recomputing
            elif chosen and not chosen.isdisjoint(module.modules()):
                self._around.add(module)
        if self._chosen and not self._is_hooked:
            self._is_hooked, hooks = True, self._undo
            hooks.callback(self._uninstall_all)
            enter, leave = outside_graphs(self._install), outside_graphs(self._uninstall)
            hooks.enter_context(module_hooks.register_module_forward_pre_hook(enter))
            hooks.enter_context(module_hooks.register_module_forward_hook(leave, always_call=True))

    @property
    def reruns_by_hand(self) -> bool:
        return call_recomputing in self._chosen.values()

    def _uninstall_all(self) -> None:
        for module in list(self._installed):
            self._uninstall(module)

    def _install(self, module: nn.Module) -> None:
        if module not in self._around or not torch.is_grad_enabled():
            return
        self._uninstall(module)  # KeyboardInterrupt skips the hook that would have done it
        for chosen in self._chosen_in(module):
            if not isinstance(chosen.forward, _Forward):
                forward = _Forward(chosen, self._chosen[chosen])
                self._installed.setdefault(module, []).append(forward)
                chosen.forward = forward

    def _uninstall(self, module: nn.Module) -> None:
        for forward in self._installed.pop(module, ()):
            forward.remove()

    def _chosen_in(self, module: nn.Module) -> Iterator[nn.Module]:
        if module in self._chosen and not is_compiled(module):
            yield module
        elif module in self._around and not is_compiled(module):
            for child in module.children():
                yield from self._chosen_in(child)


def _communicates(module: nn.Module) -> bool:
    """Each rank has its own plan, and one that repeated a collective alone would wait for ever."""
    is_among_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_among_ranks and Snapshot([module], ()).communicates
