"""Turns PyTorch's hooks into the scheduler's events.

The hooks are the process-wide ones. Hooks on a module would be copied and pickled with it, and
would make PyTorch's own layers leave their fused paths, and so change the results.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizer_hooks

from .._base import compiled, torch_private, veils
from .._base.compiled import Graphs, is_compiled, on_add, outside_graphs, untraced
from .._base.layers import Rule, own_tensors, pages_itself, runs_unknown_code
from .._base.patches import replaced
from .._base.tensors import (
    Activity,
    Role,
    inner_tensors,
)
from .._pager.memory import Memory
from .._pager.pager import Pager
from . import autocast, saving_hooks
from .communication import hold_for_collectives
from .gradients import BackwardWatcher
from .graphs import Stepper
from .keepers import Keepers
from .models import Models
from .paged_operators import PagedOperators
from .parallel import is_fully_sharded
from .passes import ENCLOSING, PLANNED_RULE, Call, Pass, Passes, enclosing_pass
from .recompute.planned import PlannedRecomputation
from .saved import Originals
from .saver import Saver
from .steps import StepWatcher
from .stock_steps import StockSteps

# The scheduler hears of each of the first so many modules of a pass, and then of one in so many.
_CHECK_IN_STRIDE = 8
_DDP_BROADCAST_BYTES = 500 << 20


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
        self._passes = Passes()
        self._saver = Saver(self, self._passes)
        #: A policy reruns modules, which takes saving hooks even at rest.
        self.recomputes_by_hand = False
        self._recomputed: list[object] = []
        #: What `remove` undoes.
        self.hooks = ExitStack()
        with compiled.same_hook_ids():
            for handle in (
                module_hooks.register_module_parameter_registration_hook(on_add(self._register)),
                module_hooks.register_module_module_registration_hook(on_add(self._register_child)),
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
        self._stepper = Stepper(self, self._passes, self._saver, self._hold_weights, self.hooks)
        Keepers(self._saver.keep, self._saver.give_back, self.hooks)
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
        return self._passes.current is not None or torch_private.in_backward()

    def saving(self) -> AbstractContextManager[object]:
        if self.is_resting or not saving_hooks.may_push():
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(*self._saver.hooks)

    def _before_compiled_call(self, backend: str) -> None:
        """Which tensors it takes is not known. Inside a module, they will be that module's."""
        current = self._passes.current
        if not (current and current.calls):
            if self.pending:
                self.finish_changes()
            return
        call = current.calls[-1]
        if call.awaits_backend:
            call.awaits_backend = False
            if not self._stepper.take_on(call, backend, overlaps=self.steps.overlaps):
                self._hold_whole(call)
        elif self.pending and call.graph_weights is None:
            self.pending.finish_for(call.module.parameters())

    def _register(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        memory = self.memory
        parts = filter(memory.is_movable, inner_tensors([] if parameter is None else [parameter]))
        if sum(memory.declare(part, Role.PARAMETER, id(part)) for part in parts):
            memory.vacate()

    def _register_child(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if self.pending and torch.compiler.is_exporting():  # it wraps the model before it traces
            self.finish_changes()
        if isinstance(module, DistributedDataParallel) and child is not None:
            self._prepare_for_ddp(child)

    def _prepare_for_ddp(self, model: nn.Module) -> None:
        """It is about to make its buckets, which another thread will write."""
        size_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        if self.memory.serves_strays:
            # `to("cpu:0")`, as Accelerate calls it, has given the weights new memory.
            for name, parameter in model.named_parameters():
                self._register(model, name, parameter)
            # The copy that it broadcasts first may not have been freed by then.
            size_bytes += min(sum(p.nbytes for p in model.parameters()), _DDP_BROADCAST_BYTES)
        self.memory.expect_unmovable(size_bytes)

    # Forward

    def _enter(self, module: nn.Module) -> None:
        current = self._passes.current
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
        inherited = current.calls[-1].rule if current.calls else PLANNED_RULE
        call = Call(module, self.rules.get(module, inherited))
        current.calls.append(call)
        self._passes.layers_run += call.rule is not inherited and call.rule.is_layer

        current.let_go()
        is_whole = is_compiled(module)
        if is_whole and not any(outer.rule.is_layer for outer in current.calls):
            call.awaits_backend = not self._passes.is_gathered(call)
        if self.memory.is_resting:
            return
        if torch_private.children(module):
            self._notice_wrapper(module)
        if is_whole and not call.awaits_backend:
            self._hold_whole(call)
        elif not is_whole and (tensors := own_tensors(module)):
            self._hold_for_call(call, tensors)
            if current.activity is not Activity.BACKWARD and autocast.is_caching():
                autocast.watch_casts(self.memory, call.undo)

    def _check_in(self, current: Pass, module: nn.Module) -> None:
        current.entries += 1
        if current.entries < _CHECK_IN_STRIDE or current.entries % _CHECK_IN_STRIDE == 0:
            current.let_go()
            current.vigil = self.memory.check_in(id(module), begins_pass=False)
        if current.owes_hooks and not self.memory.is_resting:
            current.owes_hooks, current.hooks_saving = False, True
            if torch_private.saving_hooks_are_allowed():
                saving_hooks.push_beneath_all(*self._saver.hooks)

    def _notice_wrapper(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            # At the end of backward it copies its buckets into all the gradients.
            self.backward.ending_mode = PagedOperators(self)
            if module.gradient_as_bucket_view and not torch_private.ddp_has_rebuilt(module):
                self.pending.finish_updates()  # or the old buckets would live beside the new
        elif is_fully_sharded(module) and module not in self._passes.fully_sharded:
            self._passes.fully_sharded.update(module.modules())

    def _hold_whole(self, call: Call) -> None:
        if not self.memory.is_resting:
            self.graphs.notice(call.module, self.rules)
            self._hold_for_call(call, [*call.module.parameters(), *call.module.buffers()])

    def _hold_for_call(self, call: Call, tensors: list[torch.Tensor]) -> None:
        if self._passes.is_gathered(call):
            return
        if veils.any_veiled():
            call.undo.enter_context(veils.lifted(inner_tensors(tensors)))
        if pages_itself(call.module):
            self._declare_weights(tensors)
        else:
            write = not self.memory.notices_writes and runs_unknown_code(call.module)
            call.hold = self._hold_weights(tensors, id(call.module), write)

    def _hold_weights(self, tensors: Sequence[torch.Tensor], key: int, write: bool) -> object:
        with torch_private.no_torch_function():
            return self.memory.hold(self._declare_weights(tensors), key=key, write=write)

    def _declare_weights(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the parts that can move."""
        with torch_private.no_torch_function():
            self.pending.finish_for(tensors)
            movable = list(filter(self.memory.is_movable, inner_tensors(tensors)))
            for tensor in movable:
                self.memory.declare(tensor, Role.PARAMETER, id(tensor))
                self.backward.watch(tensor)
        return movable

    def _begin_pass(self, module: nn.Module) -> Pass:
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
        begun = self._passes.current = Pass(activity, hooks_saving, Originals(self.memory))
        if self.memory.has_backward_thread:
            torch_private.put_in_tls(ENCLOSING, weakref.ref(begun))
        if activity is Activity.FORWARD:
            self._begin_training(begun, module)
        if begun.hooks_saving:
            torch_private.push_saving_hooks(*self._saver.hooks)
        return begun

    def _begin_training(self, begun: Pass, model: nn.Module) -> None:
        self.steps.has_trained = True
        begun.vigil = self.memory.check_in(id(model), begins_pass=True)
        begun.drops = self.recomputation.begin_pass(model)
        if self.memory.is_resting:
            self.pending.finish_all()
            if not (self.recomputation.drops_any or self.recomputes_by_hand):
                begun.owes_hooks, begun.hooks_saving = begun.hooks_saving, False

    def _leave(self, module: nn.Module) -> None:
        current = self._passes.current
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

    def _end_pass(self, ended: Pass) -> None:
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
        current = self._passes.current
        for call in reversed(current.calls) if current else ():
            call.end()
        if current:
            current.calls.clear()
            current.originals.let_go(of_all=True)
        if current and current.hooks_saving and self._saver.has_the_say():
            torch_private.pop_saving_hooks()
        if torch_private.is_in_tls(ENCLOSING) and torch_private.remove_from_tls:
            torch_private.remove_from_tls(ENCLOSING)  # or the thread would need the GIL as it ends
        self._passes.current = None

    # Backward

    def _begin_backward(self) -> None:
        self.steps.has_trained = True
        self._saver.begin_backward()
        self.memory.begin(Activity.EVALUATING if self.rehearsing else Activity.BACKWARD, True)

    def _end_backward(self) -> None:
        self._recomputed.clear()
        if enclosing := self._passes.current or enclosing_pass():
            self.memory.begin(enclosing.activity)
        elif self.rehearsing or not self.steps.ends_with_backward:
            self.memory.begin(Activity.IDLE)
        else:
            self.steps.end_step()
