"""The saved-tensor hooks: they decide what is stored, and fetch it again."""

from collections.abc import Callable

import torch
from torch import nn

from .._base import torch_private
from .._base.compiled import untraced
from .._base.layers import Swap
from .._base.tensors import Layout, Role, inner_tensors, is_weight, is_wrapper, plain_type
from .._pager import paging
from .._pager.memory import Stored
from .._pager.pager import Pager
from . import saving_hooks
from .passes import PLANNED_RULE, Passes
from .saved import STEPPED_NODE, Originals, SavedTensor, saved_behind
from .second_order import WaitingGradients

_OWN_TYPES = (torch.Tensor, nn.Parameter)


class Saver:
    def __init__(self, pager: Pager, passes: Passes) -> None:
        self._pager, self._memory, self._passes = pager, pager.memory, passes
        self._waiting = WaitingGradients(pager.memory)
        self.hooks = untraced(self._pack), untraced(self._unpack)
        saving_hooks.mark_as_ours(self.hooks[0])
        saving_hooks.give_functions_their_tensors()

    def has_the_say(self) -> bool:
        top = torch_private.top_saving_hooks(True)
        return bool(top) and top[0] is self.hooks[0]

    def begin_backward(self) -> None:
        self._waiting = WaitingGradients(self._memory)

    def let_go(self) -> None:
        """Of the saved tensors that the program has dropped, so that they can leave."""
        if current := self._passes.current:
            current.originals.let_go()

    def _pack(self, tensor: torch.Tensor) -> SavedTensor | None:
        if found := saved_behind(tensor):
            found[0].pass_to_autograd()
            return found[0]
        saved = self._save(tensor, self._drop_or_store, if_unstored=True)
        if saved and not self._passes.current:
            saved.is_second_order = torch_private.in_backward()
        return saved

    def keep(self, tensor: torch.Tensor) -> SavedTensor | None:
        """For what others than autograd keep, and only if it can be paged."""
        is_open = paging.pager is self._pager
        return self._save(tensor, self._store, if_unstored=False) if is_open else None

    def _save(
        self,
        tensor: torch.Tensor,
        store: Callable[[torch.Tensor], Stored | None],
        *,
        if_unstored: bool,
    ) -> SavedTensor | None:
        current = self._passes.current
        originals = current.originals if current else Originals(self._memory)
        with torch_private.no_torch_function():
            (current if current and if_unstored else originals).let_go()
            self._pager.pending.finish_for((tensor,))
            if is_wrapper(tensor) and is_weight(tensor):  # it is kept as it is, and its parts move
                self._memory.adopt([tensor], Role.PARAMETER, may_change_device=False)
            stored = store(tensor)
            saved = SavedTensor(tensor, stored, originals) if stored or if_unstored else None
        if not current:
            originals.let_go(of_all=True)
        return saved

    def give_back(self, saved: SavedTensor, *, checked: bool = False) -> torch.Tensor:
        if paging.pager is self._pager:
            self._pager.backward.notice()
        with torch_private.no_torch_function():
            tensor = saved.unpack(self._fetch, checked=checked)
        # One that was saved as `.data` has no version to tell.
        self._pager.pending.finish_for((tensor,))
        return tensor

    def _drop_or_store(self, tensor: torch.Tensor) -> Stored | None:
        current = self._passes.current
        if not (current and current.drops and current.calls):
            return self._store(tensor)
        call, drops = current.calls[-1], current.drops
        call.saves += 1
        if call.rule.swap is not Swap.PLANNED or type(tensor) is not torch.Tensor:
            return self._store(tensor)
        key = id(call.module) + (call.saves % 2**15 << 48)
        if dropped := drops.drop(tensor, key, self._passes.layers_run):
            return dropped
        if stored := self._store(tensor):
            drops.offer(tensor, stored, key)
        return stored

    def _store(self, tensor: torch.Tensor) -> Stored | None:
        if self._memory.is_resting:
            return None
        current = self._passes.current
        call = current.calls[-1] if current and current.calls else None
        rule = call.rule if call else PLANNED_RULE
        if plain_type(tensor) not in _OWN_TYPES or not self._memory.is_movable(tensor):
            return None
        of_weight = is_weight(tensor)
        size_bytes = tensor.untyped_storage().nbytes()
        if not of_weight and (rule.swap is Swap.NEVER or size_bytes < rule.smallest_bytes):
            return None
        if of_weight and call and self._passes.is_gathered(call):
            return None
        if of_weight and not self._memory.declare(tensor, Role.PARAMETER, id(tensor)):
            return None
        return self._memory.store(
            tensor, offload=rule.swap is Swap.ALWAYS, layer=self._passes.layers_run
        )

    def _unpack(self, saved: SavedTensor) -> torch.Tensor:
        is_stepped = saved.is_for_graph and hasattr(torch_private.current_node(), STEPPED_NODE)
        if is_stepped and paging.pager is self._pager:
            self._pager.backward.notice()
            return saved.stand_in(checked=True)
        tensor = self.give_back(saved, checked=True)
        saving_hooks.note_unpacked(saved, tensor)
        if paging.pager is self._pager and torch_private.in_backward():
            if saving_hooks.may_push():  # with create_graph. The engine pops them after this node.
                torch_private.push_saving_hooks(*self.hooks)
            if saved.is_second_order:
                self._waiting.page_those_of_this_node()
            if is_wrapper(tensor) and not self._memory.is_resting:
                self._pager.backward.keep_for_this_node([self._pager.hold(inner_tensors([tensor]))])
        return tensor

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        stored = self._store(tensor) if paging.pager is self._pager else None
        return tensor if stored is None else stored.fetch(Layout.of(tensor))
