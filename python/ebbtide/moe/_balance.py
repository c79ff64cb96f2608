"""What keeps the experts evenly loaded: two losses, and the update of the bias."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._checks import check_matrix, check_shape
from ._collectives import summed
from ._routing import Routing
from ._rules import SIGMOID, SIGMOID_EPSILON


def balance_loss(logits: Tensor, routing: Routing, *, coefficient: float = 1.0) -> Tensor:
    """The Switch Transformer's load-balancing loss, in float32. Even routing gives `coefficient`.

    `routing` must come from these logits: it supplies the counts and the score function.
    """
    check_matrix("logits", logits)
    (tokens, topk), experts = routing.indices.shape, routing.counts.shape[0]
    check_shape("logits", logits, (tokens, experts))
    if routing._rules.score != SIGMOID:
        scores = logits.float().softmax(1)
    else:
        scores = logits.float().sigmoid()
        if topk > 1:
            scores = scores / (scores.sum(1, keepdim=True) + SIGMOID_EPSILON)
    scale: float = coefficient * experts / (max(tokens, 1) ** 2 * topk)
    return (scores.sum(0) * routing.counts).sum() * scale


def z_loss(logits: Tensor, *, coefficient: float = 1.0) -> Tensor:
    """The mean of logsumexp(logits)^2 over the tokens, in float32. It keeps the logits small."""
    check_matrix("logits", logits)
    return logits.float().logsumexp(1).square().sum() * (coefficient / max(logits.shape[0], 1))


def update_expert_bias(
    expert_bias: Tensor,
    counts: Tensor,
    *,
    rate: float = 1e-3,
    process_group: ProcessGroup | None = None,
) -> None:
    """Raise the bias of the experts below the mean count by `rate`, and lower that of those above.

    Call it once per step, with the counts summed over micro-batches. They are then summed over
    `process_group`. The last dimension is the experts, so stacked layers work too.
    """
    if expert_bias.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"expert_bias must be float32: {expert_bias.dtype} rounds the updates away")
    check_shape("counts", counts, expert_bias.shape)
    counts = summed(counts.detach() if counts.is_floating_point() else counts.long(), process_group)
    # No division, so integer counts compare exactly with their mean.
    shortfall = counts.sum(-1, keepdim=True) - counts * counts.shape[-1]
    with torch.no_grad():
        expert_bias.add_(shortfall.sign().to(expert_bias), alpha=rate)
