"""The mixture-of-experts layer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._base import torch_private
from .._base.errors import Error
from . import _replicas
from ._activation import repeatable
from ._balance import balance_loss, update_expert_bias, z_loss
from ._checks import check_matrix
from ._collectives import check_group, summed
from ._experts import Experts
from ._handoff import Activation
from ._local_experts import LocalExperts
from ._migration import migrate
from ._placement import ExpertPlacer, Seating
from ._routing import Routing, route, route_by
from ._staged_mlp import StagedCall
from ._tracker import LossTracker


class _AddLoss(torch.autograd.Function):
    """Passes `carrier` on. When its gradient comes, `loss` gets one too."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient.new_ones(())


def _gate(activation: Activation, product: Tensor) -> Tensor:
    gate, up = product.chunk(2, dim=1)
    return activation(gate) * up


def _check_not_moved(experts: LocalExperts, seating: Seating, _: object) -> None:
    if experts.seating.experts != seating.experts:
        raise Error("experts have migrated between this forward and its backward")


class MoELayer(torch_private.ModuleWithConversion):
    """A router, its experts and perhaps a shared expert. Maps [..., H] to [..., H].

    Args:
        ffn_hidden_size: The width F of each expert.
        gated: Experts compute `activation(gate) * up`, as SwiGLU does.
        activation: Runs again in backward, so a random one is refused.
        shared_ffn_hidden_size: The width of an expert that every token passes through.
        memory_level: 0 keeps the first matrix product for backward; 1 recomputes that too.
        use_expert_bias: Keep a bias for the sigmoid, which `update_expert_bias` moves.
        balance_loss_coefficient, z_loss_coefficient: In training, backward adds the gradients of
            these losses by itself, times the attribute `aux_loss_scale`. Set that to whatever
            multiplies the main loss: a gradient scaler's scale, or 1 / micro-batches.
        tracker, layer_index: Where those losses are logged.
        expert_parallel_group: Spread the experts evenly over these ranks, which then call the
            layer together. The experts' gradients are the mean over the ranks' losses.
        routing_options: The other options of `route`.
    """

    expert_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        topk: int,
        *,
        gated: bool = True,
        activation: Activation = nn.functional.silu,
        shared_ffn_hidden_size: int | None = None,
        memory_level: int = 0,
        use_expert_bias: bool = False,
        balance_loss_coefficient: float = 0.0,
        z_loss_coefficient: float = 0.0,
        tracker: LossTracker | None = None,
        layer_index: int = 0,
        expert_parallel_group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **routing_options: Any,
    ) -> None:
        super().__init__()
        no_logits = torch.empty(0, num_experts, dtype=torch.float32, device="cpu")
        any_bias = no_logits.new_zeros(num_experts) if use_expert_bias else None
        self._rules = route(no_logits, topk, expert_bias=any_bias, **routing_options)._rules
        check_group("expert_parallel_group", expert_parallel_group)
        self.memory_level = memory_level
        self._gated, self.activation = gated, activation
        self.balance_loss_coefficient = balance_loss_coefficient
        self.z_loss_coefficient = z_loss_coefficient
        self.aux_loss_scale: float | Tensor = 1.0
        self.tracker, self.layer_index = tracker, layer_index
        self._probed: tuple[object, Activation] | None = None
        # Not a buffer: DistributedDataParallel would overwrite it with that of rank 0.
        self._counts: Tensor | None = None

        options: dict[str, Any] = {"gated": gated, "device": device, "dtype": dtype}
        sizes = num_experts, hidden_size, ffn_hidden_size
        self.router = nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.experts = (
            Experts(*sizes, **options)
            if expert_parallel_group is None
            else LocalExperts(*sizes, group=expert_parallel_group, **options)
        )
        self.shared_expert = None
        if shared_ffn_hidden_size is not None:
            self.shared_expert = Experts(1, hidden_size, shared_ffn_hidden_size, **options)
        bias = torch.zeros(num_experts, dtype=torch.float32, device=device)
        self.register_buffer("expert_bias", bias if use_expert_bias else None)

    @property
    def memory_level(self) -> int:
        return self._memory_level

    @memory_level.setter
    def memory_level(self, level: int) -> None:
        if level not in (0, 1):
            raise ValueError(f"memory_level must be 0 or 1, not {level!r}")
        self._memory_level = level

    # The routing decides the shapes, so a compiled model runs this layer between its graphs.
    @torch_private.disable_dynamo
    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens, seating = self._as_tokens(hidden_states), None
        if isinstance(self.experts, LocalExperts):
            self.experts.check_usable()
            seating = self.experts.seating
            _replicas.check_mesh_at_steps(self.experts, self.router)
        _replicas.note_ddp(self.router)
        logits = self.router(tokens)
        routing = route_by(self._rules, logits, self.expert_bias, torch.float32)
        if self.training:
            routing = self._add_losses(logits, routing)
            if (
                not torch_private.in_backward()
            ):  # where a checkpoint repeats a forward that has been counted
                self._counts = routing.counts + self._take_own_counts().to(tokens.device)
        activation = self._repeatable_activation(tokens)
        call = StagedCall(
            tokens,
            routing,
            functools.partial(_gate, activation) if self._gated else activation,
            has_shared_expert=self.shared_expert is not None,
            keeps_product=self.memory_level == 0,
            seating=seating,
            experts_learn=any(weight.requires_grad for weight in self.experts.parameters()),
            fingerprint=_replicas.fingerprint(self.router) if seating else 0,
        )
        self.experts(call)
        if self.shared_expert is not None:
            self.shared_expert(call)
        output = call.combine()
        if seating and output.grad_fn:
            check = functools.partial(_check_not_moved, self._spread_experts(), seating)
            output.grad_fn.register_prehook(check)
        return output.view(hidden_states.shape)

    def _repeatable_activation(self, tokens: Tensor) -> Activation:
        if not torch.is_grad_enabled():
            return self.activation
        key = self.activation, self.training
        if self._probed is None or self._probed[0] != key:
            self._probed = key, repeatable(self.activation, len(self.experts.weight2[0]), tokens)
        return self._probed[1]

    def take_counts(self, *, process_group: ProcessGroup | None = None) -> Tensor:
        """The tokens routed to each expert in training since the last call, before any drop.

        They are summed over `process_group`, by default the `expert_parallel_group`.
        """
        if process_group is None and isinstance(self.experts, LocalExperts):
            process_group = self.experts.seating.group
        return summed(self._take_own_counts(), process_group)

    def update_expert_bias(
        self,
        counts: Tensor | None = None,
        *,
        rate: float = 1e-3,
        process_group: ProcessGroup | None = None,
    ) -> None:
        """Once per step, move the bias to even out `counts`, by default `take_counts()`. Either
        are summed over `process_group`. With neither, the counts are those of all ranks that DDP,
        FSDP2 or expert parallelism has given this layer."""
        if self.expert_bias is None:
            raise ValueError("this layer has no bias: build it with use_expert_bias=True")
        if counts is None:
            counts = self.take_counts(process_group=process_group)
            if process_group is None and not isinstance(self.experts, LocalExperts):
                counts = functools.reduce(summed, _replicas.groups(self.router), counts)
            process_group = None
        update_expert_bias(self.expert_bias, counts, rate=rate, process_group=process_group)

    @property
    def local_experts(self) -> list[int]:
        """The experts that this process holds, in the order of `experts.weight1`."""
        if isinstance(self.experts, LocalExperts):
            return list(self.experts.seating.own)
        return list(range(self.router.out_features))

    @property
    def placer(self) -> ExpertPlacer:
        """What `rebalance` asks. Set its `interval` and `decay` alike on all ranks."""
        return self._spread_experts().placer

    def rebalance(
        self, optimizer: torch.optim.Optimizer | None, counts: Tensor | None = None
    ) -> bool:
        """Once per step, on every rank: give `placer` the `counts` of all ranks, by default
        `take_counts()`, and migrate the experts when it says so. Returns whether any moved."""
        ranks = self.placer.step(self.take_counts() if counts is None else counts)
        return ranks is not None and self.migrate_experts(optimizer, ranks)

    def migrate_experts(
        self, optimizer: torch.optim.Optimizer | None, ranks: Sequence[int]
    ) -> bool:
        """On every rank: move expert e to `ranks[e]` of the group, with its gradients and its state
        in `optimizer`. Returns whether any moved."""
        return migrate(self._spread_experts(), ranks, optimizer)

    def _spread_experts(self) -> LocalExperts:
        if not isinstance(self.experts, LocalExperts):
            raise ValueError("this layer holds all experts: build it with expert_parallel_group")
        return self.experts

    def _take_own_counts(self) -> Tensor:
        counts, self._counts = self._counts, None
        if counts is None:
            weight = self.router.weight
            return torch.zeros(self.router.out_features, dtype=torch.int64, device=weight.device)
        return counts

    def extra_repr(self) -> str:
        return f"topk={self._rules.topk}, gated={self._gated}, memory_level={self.memory_level}"

    def _as_tokens(self, hidden_states: Tensor) -> Tensor:
        width = self.router.in_features
        if hidden_states.shape[-1:] != (width,):
            raise ValueError(f"the input must be [..., {width}], not {list(hidden_states.shape)}")
        tokens = hidden_states.reshape(-1, width)
        check_matrix("the input", tokens)
        if torch.is_autocast_enabled(tokens.device.type):
            return tokens.to(torch.get_autocast_dtype(tokens.device.type))
        return tokens

    def _add_losses(self, logits: Tensor, routing: Routing) -> Routing:
        terms = []
        if self.balance_loss_coefficient:
            loss = self._track("load_balancing_loss", balance_loss(logits, routing))
            terms.append(loss * self.balance_loss_coefficient)
        if self.z_loss_coefficient:
            terms.append(self._track("z_loss", z_loss(logits)) * self.z_loss_coefficient)
        if not terms:
            return routing
        total = (torch.stack(terms) * self.aux_loss_scale).sum()
        return dataclasses.replace(routing, weights=_AddLoss.apply(routing.weights, total))

    def _track(self, name: str, loss: Tensor) -> Tensor:
        if self.tracker is not None and not torch_private.in_backward():
            self.tracker.add(name, loss, layer=self.layer_index)
        return loss

    def _around_conversion(self, convert: Callable[[], object]) -> None:
        # The bias follows the layer's device but stays float32: half types round its updates away.
        bias = self.expert_bias
        convert()
        converted = self.expert_bias
        if bias is not None and converted is not None and converted.dtype != bias.dtype:
            self.expert_bias = bias.to(converted.device)
