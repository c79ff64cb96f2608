"""`experts_implementation="ebbtide"`, in transformers' interface for experts."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._base import torch_private
from .._base.errors import Error
from .._base.layers import EXPERTS_IMPLEMENTATION
from .._base.tensors import is_ordinary
from ..moe._stacked_experts import Stacks, run_stacked_experts


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(EXPERTS_IMPLEMENTATION, _forward)


# The routing decides the shapes, so a compiled model runs this between its graphs.
@torch_private.disable_dynamo
def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    stacks = Stacks(first, experts.down_proj, inputs_last=not experts.is_transposed)
    _check_supported(experts, stacks)
    tokens, device = hidden_states, hidden_states.device.type
    if torch.is_autocast_enabled(device):
        tokens = tokens.to(torch.get_autocast_dtype(device))
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    output = run_stacked_experts(tokens, top_k_index, top_k_weights, stacks, activation)
    return output.to(hidden_states.dtype)


def _check_supported(experts: Any, stacks: Stacks) -> None:
    # Under `parametrizations` are the sources of the stacks, as with PEFT's `target_parameters`.
    others = [
        name
        for name, weight in experts.named_parameters()
        if not (weight is stacks.first or weight is stacks.second or "parametrizations." in name)
    ]
    if experts.has_bias:
        cause = "have biases"
    elif getattr(experts, "has_post_expert_norm", False):
        cause = "end in a norm"
    elif others:
        cause = f"have the further weight {others[0]}"
    elif getattr(experts, "_is_expert_parallel", False):
        cause = "are spread over ranks"
    elif not (is_ordinary(stacks.first) and is_ordinary(stacks.second)):
        cause = "are sharded or quantized"
    else:
        return
    raise Error(
        f"experts_implementation={EXPERTS_IMPLEMENTATION!r} cannot run these "
        f"{type(experts).__name__}, which {cause}: choose another"
    )
