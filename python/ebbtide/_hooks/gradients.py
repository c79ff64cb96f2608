"""Tells the scheduler when a backward pass begins and ends, and what it does to gradients."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._base import torch_private
from .._base.compiled import untraced
from .._base.tensors import Role
from .._pager.pager import Pager

# The scheduler hears of one in so many gradients: about one in each layer of a transformer.
_CHECK_IN_STRIDE = 8


def _is_own(gradient: torch.Tensor) -> bool:
    """A view is part of someone's buffer, such as a bucket of DDP's, that other threads write."""
    return torch_private.view_base(gradient) is None


class BackwardWatcher:
    """See `Backward`."""

    def __init__(
        self, pager: Pager, on_begin: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._memory, self._pending = pager.memory, pager.pending
        #: For the operators that others run at the end of the next backward pass.
        self.ending_mode: torch_private.DispatchMode | None = None
        self._on_begin, self._on_end = on_begin, on_end
        self._ending: Callable[[], object] = lambda: None
        self._accumulating: dict[int, object] = {}
        self._ready_count = 0
        self._kept: tuple[object, list[object]] = (None, [])
        # By TensorImpl, which has the hooks. Nothing here may refer to a parameter, even weakly:
        # `swap_tensors` would refuse it.
        self._hooks: dict[int, tuple[weakref.ref[Any], RemovableHandle, RemovableHandle]] = {}
        self._before = unserializable_hook(untraced(self._before_accumulating))
        self._after = untraced(self._after_accumulating)

    def notice(self) -> None:
        if self._kept[1] and self._kept[0] is not torch_private.current_node():
            self._kept = (None, [])
        if self._ending() is not None or not torch_private.in_backward():
            return

        def first_callback() -> None:
            mode, self.ending_mode = self.ending_mode, None
            if mode is not None:
                torch_private.push_dispatch_mode(mode)  # the engine restores the stack
            torch_private.after_backward(untraced(end))  # so it runs after DDP's and FSDP's

        def end() -> None:
            self._ending = lambda: None
            self._accumulating.clear()
            self._kept = (None, [])
            self._on_end()

        # Only the engine holds the callback, so it also goes when a backward pass fails.
        self._ending = weakref.ref(end)
        self._accumulating.clear()
        self._ready_count = 0
        torch_private.after_backward(untraced(first_callback))
        self._on_begin()

    def keep_for_this_node(self, holders: list[object]) -> None:
        if torch_private.in_backward():
            node = torch_private.current_node()
            self._kept = (node, (self._kept[1] if self._kept[0] is node else []) + holders)

    def watch(self, parameter: Any) -> None:
        key = torch_private.implementation(parameter)
        if key in self._hooks or not (parameter.requires_grad and parameter.is_leaf):
            return
        if self._after in (torch_private.accumulation_hooks(parameter) or {}).values():
            # After `swap_tensors`, these tables serve the TensorImpl that it had before.
            torch_private.drop_gradient_hooks(parameter)
        handles = (
            parameter.register_hook(self._before),
            parameter.register_post_accumulate_grad_hook(self._after),
        )
        hooks = torch_private.accumulation_hooks(parameter)
        self._hooks[key] = (weakref.ref(hooks, lambda _: self._hooks.pop(key, None)), *handles)

    def declare(self, gradient: torch.Tensor, key: int) -> bool:
        return _is_own(gradient) and self._memory.declare(gradient, Role.GRADIENT, key)

    def _before_accumulating(self, incoming: torch.Tensor) -> None:
        self.notice()
        parameter = getattr(torch_private.current_node(), "variable", None)
        if parameter is None:
            return
        gradient, key = parameter.grad, id(parameter)
        if self._memory.is_resting and (gradient is None or type(gradient) is torch.Tensor):
            return
        self._pending.finish_for([gradient])
        if self._memory.is_movable(gradient) and self.declare(gradient, key):
            both = [gradient, incoming] if hasattr(incoming, "_ebbtide_may_leave") else [gradient]
            self._accumulating[key] = self._memory.hold(both, key=key, write=True)

    def _after_accumulating(self, parameter: torch.Tensor) -> None:
        gradient, key = parameter.grad, id(parameter)
        was_paged = self._accumulating.pop(key, None) is not None
        memory = self._memory
        is_followed = was_paged or not memory.is_resting
        if (
            is_followed
            and memory.is_movable(gradient)
            and _is_own(gradient)
            and not gradient.requires_grad
        ):
            memory.gradient_ready(gradient, key)
        if memory.vigil and self._ready_count % _CHECK_IN_STRIDE == 0:
            memory.check_in(key, begins_pass=False)
        self._ready_count += 1

    def remove(self) -> None:
        for _, *handles in list(self._hooks.values()):
            for handle in handles:
                handle.remove()
        self._hooks.clear()
        self._kept = (None, [])
        self._accumulating.clear()
