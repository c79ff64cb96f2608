"""`experts_implementation="ebbtide"`, in transformers' interface for experts."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from .._base import torch_private
from .._base.errors import Error
from .._base.layers import EXPERTS_IMPLEMENTATION
from .._base.tensors import is_ordinary
from ..moe._activation import swiglu
from ..moe._handoff import Activation
from ..moe._stacked_experts import Stacks, run_stacked_experts


def register() -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(EXPERTS_IMPLEMENTATION, _forward)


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
    output = run_stacked_experts(tokens, top_k_index, top_k_weights, stacks, _activation(experts))
    return output.to(hidden_states.dtype)


def _activation(experts: Any) -> Activation:
    own: Activation = experts._apply_gate if experts.has_gate else experts.act_fn
    is_usual_gate = getattr(own, "__module__", None) == moe.__name__  # not the model's own
    if is_usual_gate and type(experts.act_fn) in (nn.SiLU, SiLUActivation):
        return own if any(torch_private.forward_hooks(experts.act_fn)) else swiglu
    return own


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
