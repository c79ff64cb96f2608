"""The router's options, as the operators and the C library take them."""

import functools
import math
import warnings
from typing import Any, NamedTuple

SOFTMAX, PRE_SOFTMAX, SIGMOID = range(3)
KEEP_HEAVIEST, KEEP_EARLIEST = range(2)
SIGMOID_EPSILON = 1e-20


class Rules(NamedTuple):
    """As in ebb_moe_router, 0 stands for no groups and for no capacity."""

    topk: int
    score: int = SOFTMAX
    drop_policy: int = KEEP_HEAVIEST
    num_groups: int = 0
    group_topk: int = 0
    scaling_factor: float = 1.0
    capacity_factor: float = 0.0
    pad_to_capacity: bool = False
    fix_router: bool = False

    def as_struct(self, num_experts: int, bias_address: int) -> tuple[Any, ...]:
        return (num_experts, *self[:3], bias_address, *self[3:])

    def capacity(self, num_tokens: int, num_experts: int) -> int:
        if self.capacity_factor in (0, math.inf):
            return num_tokens
        share = num_tokens * self.topk / num_experts
        return min(num_tokens, math.ceil(share * self.capacity_factor))

    def warn_if_weights_are_constant(self) -> None:
        if self.topk == 1 and self.score == SOFTMAX:
            _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "with topk=1, a softmax over the chosen logit is constant, so the router cannot learn; "
        "pass use_pre_softmax=True or score_function='sigmoid'",
        stacklevel=2,
    )
