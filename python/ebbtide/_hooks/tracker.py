"""Turns PyTorch's hooks into the scheduler's events.

The hooks are the process-wide ones. Hooks on a module would be copied and pickled with it, and
would make PyTorch's own layers leave their fused paths, and so change the results.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizer_hooks

from .._base import compiled, torch_private
from .._base.compiled import Graphs, is_compiled, outside_graphs, untraced
from .._base.layers import Rule, Swap, own_tensors, pages_itself, runs_unknown_code
from .._base.patches import replaced
from .._base.tensors import (
    Activity,
    Layout,
    Role,
    Vigil,
    inner_tensors,
    is_weight,
    is_wrapper,
    plain_type,
)
from .._pager import paging
from .._pager.memory import Memory, Stored
from .._pager.pager import Pager
from . import autocast, saving_hooks
from .communication import hold_for_collectives
from .gradients import BackwardWatcher
from .keepers import Keepers
from .models import Models
from .paged_operators import PagedOperators
from .parallel import is_fully_sharded
from .recompute.planned import Drops, PlannedRecomputation
from .saved import Originals, SavedTensor
from .second_order import WaitingGradients
from .steps import StepWatcher
from .stock_steps import StockSteps

_PLANNED_RULE = Rule()
_OWN_TYPES = (torch.Tensor, nn.Parameter)
# The key of the running `_Pass` in PyTorch's thread-local state, for autograd's thread.
_ENCLOSING = "ebbtide.pass"
# The scheduler hears of each of the first so many modules of a pass, and then of one in so many.
_CHECK_IN_STRIDE = 8


@dataclass(slots=True)
class _Call:
    """A module's forward, while it runs."""

    module: nn.Module
    rule: Rule
    saves: int = 0
    hold: object = None
    undo: Callable[[], None] | None = None

    def end(self) -> None:
        undo, self.undo, self.hold = self.undo, None, None
        if undo:
            undo()


@dataclass(slots=True, weakref_slot=True)
class _Pass:
    """The outermost of them."""

    activity: Activity
    hooks_saving: bool
    originals: Originals
    calls: list[_Call] = field(default_factory=list)
    entries: int = 0
    vigil: Vigil = Vigil.AWAKE
    #: The saving hooks are pushed only if the scheduler wakes.
    owes_hooks: bool = False
    drops: Drops | None = None

    def let_go(self, *, of_all: bool = False) -> None:
        self.originals.let_go(of_all=of_all)
        if self.drops:
            self.drops.settle(for_good=of_all)


class _ThreadState(threading.local):
    current: _Pass | None = None


def _enclosing_pass() -> _Pass | None:
    """The forward from which this backward pass was called, on whichever thread."""
    found = (
        torch_private.get_from_tls(_ENCLOSING)() if torch_private.is_in_tls(_ENCLOSING) else None
    )
    return found if found and found.calls else None


class Tracker(Pager):
    backward: BackwardWatcher

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self.backward = BackwardWatcher(self, self._begin_backward, self._end_backward)
        self.rules: weakref.WeakKeyDictionary[nn.Module, Rule] = weakref.WeakKeyDictionary()
        self.graphs = Graphs(self._enter, self._leave)
        self.models = Models(memory, self.graphs, self.backward.watch)
        self.steps = StepWatcher(self, self.models.explaining)
        self.recomputation = PlannedRecomputation(memory)
        self._thread = _ThreadState()
        #: A policy reruns modules, which takes saving hooks even at rest.
        self.recomputes_by_hand = False
        self._layers_run = 0
        self._waiting = WaitingGradients(memory)
        self._recomputed: list[object] = []
        self._fully_sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._saving_hooks = untraced(self._pack), untraced(self._unpack)
        saving_hooks.mark_as_ours(self._saving_hooks[0])
        saving_hooks.give_functions_their_tensors()
        #: What `remove` undoes.
        self.hooks = ExitStack()
        for handle in (
            module_hooks.register_module_parameter_registration_hook(self._register),
            module_hooks.register_module_module_registration_hook(self._register_child),
            module_hooks.register_module_forward_pre_hook(outside_graphs(self._enter)),
            module_hooks.register_module_forward_hook(
                outside_graphs(self._leave), always_call=True
            ),
            optimizer_hooks.register_optimizer_step_pre_hook(untraced(self.steps.before_step)),
            optimizer_hooks.register_optimizer_step_post_hook(untraced(self.steps.after_step)),
        ):
            self.hooks.enter_context(handle)
        for owner, load_state in (
            (nn.Module, self.models.load_state),
            (torch.optim.Optimizer, self.steps.load_state),
        ):
            self.hooks.enter_context(replaced(owner, "load_state_dict", load_state))
        StockSteps(self, self.hooks)
        Keepers(self._keep, self._give_back, self.hooks)
        saving_hooks.let_transforms_pass(self.hooks)
        compiled.let_export_pass_hooks(self.hooks)
        self.hooks.enter_context(
            compiled.before_compiled_code(self._before_compiled_call, self.finish_changes)
        )
        hold_for_collectives(self, self.hooks)
        self.hooks.callback(self.graphs.remove)
        self.hooks.callback(self.backward.remove)

    def remove(self) -> None:
        self._abandon_pass()
        self._recomputed.clear()
        self.hooks.close()

    def is_in_pass(self) -> bool:
        return self._thread.current is not None or torch_private.in_backward()

    def saving(self) -> AbstractContextManager[object]:
        if self.is_resting or not saving_hooks.may_push():
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(*self._saving_hooks)

    def _before_compiled_call(self) -> None:
        """Which tensors it takes is not known. Inside a module, they will be that module's."""
        if not self.pending:
            return
        current = self._thread.current
        if current and current.calls:
            self.pending.finish_for(current.calls[-1].module.parameters())
        else:
            self.finish_changes()

    def _register(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        memory = self.memory
        parts = filter(memory.is_movable, inner_tensors([] if parameter is None else [parameter]))
        if sum(memory.declare(part, Role.PARAMETER, id(part)) for part in parts):
            memory.vacate()

    def _register_child(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if self.pending and torch.compiler.is_exporting():  # it wraps the model before it traces
            self.finish_changes()
        if isinstance(module, DistributedDataParallel) and child is not None:
            # It is about to make its buckets, which another thread will write.
            self.memory.expect_unmovable(
                sum(p.nbytes for p in child.parameters() if p.requires_grad)
            )

    # Forward

    def _enter(self, module: nn.Module) -> None:
        current = self._thread.current
        if current and (not current.calls or current.calls[0].module is module):
            self._abandon_pass()  # KeyboardInterrupt skips the hook that would have ended it
            current = None
        if current is None:
            if next(module.parameters(), None) is None:
                return  # a loss, or a transform in some loader's thread
            current = self._begin_pass(module)
        elif current.vigil:
            self._check_in(current, module)
            if current.owes_hooks:
                return
        inherited = current.calls[-1].rule if current.calls else _PLANNED_RULE
        call = _Call(module, self.rules.get(module, inherited))
        current.calls.append(call)
        self._layers_run += call.rule is not inherited and call.rule.is_layer

        current.let_go()
        if self.memory.is_resting:
            return
        if torch_private.children(module):
            self._notice_wrapper(module)
        with torch_private.no_torch_function():
            if is_compiled(module):
                self.graphs.notice(module, self.rules)
                self._hold_weights(call, [*module.parameters(), *module.buffers()])
            elif tensors := own_tensors(module):
                self._hold_weights(call, tensors)
                if current.activity is not Activity.BACKWARD and autocast.is_caching():
                    call.undo = autocast.watch_casts(self.memory)

    def _check_in(self, current: _Pass, module: nn.Module) -> None:
        current.entries += 1
        if current.entries < _CHECK_IN_STRIDE or current.entries % _CHECK_IN_STRIDE == 0:
            current.let_go()
            current.vigil = self.memory.check_in(id(module), begins_pass=False)
        if current.owes_hooks and not self.memory.is_resting:
            current.owes_hooks, current.hooks_saving = False, True
            if torch_private.saving_hooks_are_allowed():
                saving_hooks.push_beneath_all(*self._saving_hooks)

    def _notice_wrapper(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            # At the end of backward it copies its buckets into all the gradients.
            self.backward.ending_mode = PagedOperators(self)
            if module.gradient_as_bucket_view and not torch_private.ddp_has_rebuilt(module):
                self.pending.finish_updates()  # or the old buckets would live beside the new
        elif is_fully_sharded(module) and module not in self._fully_sharded:
            self._fully_sharded.update(module.modules())

    def _is_gathered(self, call: _Call) -> bool:
        """FSDP gathers a module's weights for each use, and frees them again by itself."""
        return bool(self._fully_sharded) and call.module in self._fully_sharded

    def _hold_weights(self, call: _Call, tensors: list[torch.Tensor]) -> None:
        if self._is_gathered(call):
            return
        self.pending.finish_for(tensors)
        movable = list(filter(self.memory.is_movable, inner_tensors(tensors)))
        for tensor in movable:
            self.memory.declare(tensor, Role.PARAMETER, id(tensor))
            self.backward.watch(tensor)
        if not pages_itself(call.module):
            write = not self.memory.notices_writes and runs_unknown_code(call.module)
            call.hold = self.memory.hold(movable, key=id(call.module), write=write)

    def _begin_pass(self, module: nn.Module) -> _Pass:
        self.raise_late_error()
        if torch_private.in_backward():
            activity = Activity.BACKWARD  # a checkpoint recomputes
            self.backward.notice()
            self._recomputed.clear()
        else:
            trains = torch.is_grad_enabled() and not self.rehearsing
            activity = Activity.FORWARD if trains else Activity.EVALUATING
            if not (is_attached := module in self.rules):
                self.models.meet(module)
            self.memory.begin(activity, is_attached)
            if torch_private.anything_compiled():
                self.graphs.hook(part for part in self.rules if part is not module)
        hooks_saving = saving_hooks.may_push()
        begun = self._thread.current = _Pass(activity, hooks_saving, Originals(self.memory))
        if self.memory.has_backward_thread:
            torch_private.put_in_tls(_ENCLOSING, weakref.ref(begun))
        if activity is Activity.FORWARD:
            self._begin_training(begun, module)
        if begun.hooks_saving:
            torch_private.push_saving_hooks(*self._saving_hooks)
        return begun

    def _begin_training(self, begun: _Pass, model: nn.Module) -> None:
        self.steps.has_trained = True
        begun.vigil = self.memory.check_in(id(model), begins_pass=True)
        begun.drops = self.recomputation.begin_pass(model)
        if self.memory.is_resting:
            self.pending.finish_all()
            if not (self.recomputation.drops_any or self.recomputes_by_hand):
                begun.owes_hooks, begun.hooks_saving = begun.hooks_saving, False

    def _leave(self, module: nn.Module) -> None:
        current = self._thread.current
        if current is None:
            return
        for call in reversed(current.calls):
            if call.module is module:
                break
        else:
            return
        while True:
            call = current.calls.pop()
            if current.activity is Activity.BACKWARD and not current.hooks_saving:
                # The checkpoint's own hooks will hand these weights to backward, unseen by us.
                self._recomputed.append(call.hold)
            call.end()
            if call.module is module:
                break
        current.let_go()
        if not current.calls:
            self._end_pass(current)

    def _end_pass(self, ended: _Pass) -> None:
        try:
            ended.let_go(of_all=True)
        finally:
            self._abandon_pass()
        if ended.activity is Activity.BACKWARD:
            return
        try:
            self.pending.finish_updates()
        finally:
            evaluated = ended.activity is Activity.EVALUATING
            with self.models.explaining():
                self.memory.begin(Activity.IDLE if evaluated else Activity.AWAITING_BACKWARD)

    def _abandon_pass(self) -> None:
        """Ctrl-C may have come just before the hooks were pushed, or just after their pop."""
        current = self._thread.current
        for call in reversed(current.calls) if current else ():
            call.end()
        if current:
            current.calls.clear()
            current.originals.let_go(of_all=True)
        top = current and torch_private.top_saving_hooks(True)
        if current and current.hooks_saving and top and top[0] is self._saving_hooks[0]:
            torch_private.pop_saving_hooks()
        if torch_private.is_in_tls(_ENCLOSING) and torch_private.remove_from_tls:
            torch_private.remove_from_tls(_ENCLOSING)  # or the thread would need the GIL as it ends
        self._thread.current = None

    # Saved tensors

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        current = self._thread.current
        originals = current.originals if current else Originals(self.memory)
        with torch_private.no_torch_function():
            (current or originals).let_go()
            self.pending.finish_for((tensor,))
            if is_wrapper(tensor) and is_weight(tensor):  # it is kept as it is, and its parts move
                self.memory.adopt([tensor], Role.PARAMETER, may_change_device=False)
            saved = SavedTensor(tensor, self._drop_or_store(tensor, current), originals)
        if not current:
            originals.let_go(of_all=True)
            saved.is_second_order = torch_private.in_backward()
        return saved

    def _keep(self, tensor: torch.Tensor) -> SavedTensor | None:
        """For what others than autograd keep, and only if it can be paged."""
        if paging.pager is not self:
            return None
        current = self._thread.current
        originals = current.originals if current else Originals(self.memory)
        with torch_private.no_torch_function():
            originals.let_go()
            self.pending.finish_for((tensor,))
            stored = self._store(tensor)
            saved = None if stored is None else SavedTensor(tensor, stored, originals)
        if not current:
            originals.let_go(of_all=True)
        return saved

    def _give_back(self, saved: SavedTensor, *, checked: bool = False) -> torch.Tensor:
        if paging.pager is self:
            self.backward.notice()
        with torch_private.no_torch_function():
            tensor = saved.unpack(self._fetch, checked=checked)
        self.pending.finish_for((tensor,))  # one that was saved as `.data` has no version to tell
        return tensor

    def _drop_or_store(self, tensor: torch.Tensor, current: _Pass | None) -> Stored | None:
        if not (current and current.drops and current.calls):
            return self._store(tensor)
        call, drops = current.calls[-1], current.drops
        call.saves += 1
        if call.rule.swap is not Swap.PLANNED or type(tensor) is not torch.Tensor:
            return self._store(tensor)
        key = id(call.module) + (call.saves % 2**15 << 48)
        if dropped := drops.drop(tensor, key, self._layers_run):
            return dropped
        if stored := self._store(tensor):
            drops.offer(tensor, stored, key)
        return stored

    def _store(self, tensor: torch.Tensor) -> Stored | None:
        if self.memory.is_resting:
            return None
        current = self._thread.current
        call = current.calls[-1] if current and current.calls else None
        rule = call.rule if call else _PLANNED_RULE
        if plain_type(tensor) not in _OWN_TYPES or not self.memory.is_movable(tensor):
            return None
        of_weight = is_weight(tensor)
        size_bytes = tensor.untyped_storage().nbytes()
        if not of_weight and (rule.swap is Swap.NEVER or size_bytes < rule.smallest_bytes):
            return None
        if of_weight and call and self._is_gathered(call):
            return None
        if of_weight and not self.memory.declare(tensor, Role.PARAMETER, id(tensor)):
            return None
        return self.memory.store(tensor, offload=rule.swap is Swap.ALWAYS, layer=self._layers_run)

    def _unpack(self, saved: SavedTensor) -> torch.Tensor:
        tensor = self._give_back(saved, checked=True)
        saving_hooks.note_unpacked(saved, tensor)
        if paging.pager is self and torch_private.in_backward():
            if saving_hooks.may_push():  # with create_graph. The engine pops them after this node.
                torch_private.push_saving_hooks(*self._saving_hooks)
            if saved.is_second_order:
                self._waiting.page_those_of_this_node()
            if is_wrapper(tensor) and not self.is_resting:
                self.backward.keep_for_this_node([self.hold(inner_tensors([tensor]))])
        return tensor

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        stored = self._store(tensor) if paging.pager is self else None
        return tensor if stored is None else stored.fetch(Layout.of(tensor))

    # Backward

    def _begin_backward(self) -> None:
        self.steps.has_trained, self._waiting = True, WaitingGradients(self.memory)
        self.memory.begin(Activity.EVALUATING if self.rehearsing else Activity.BACKWARD, True)

    def _end_backward(self) -> None:
        self._recomputed.clear()
        if enclosing := self._thread.current or _enclosing_pass():
            self.memory.begin(enclosing.activity)
        elif self.rehearsing or not self.steps.ends_with_backward:
            self.memory.begin(Activity.IDLE)
        else:
            self.steps.end_step()
