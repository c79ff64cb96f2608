"""Packed state in fp32, for the length of an update on a device. ebbtide/adamw.h has the formats.

Making one of these changes no state, and `store` allocates nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.torch_private import copy_each
from .._pager.update import STATE_GROUP
from .scratch import gathered

#: EBB_LEAST_SCALE_BITS
_LEAST_SCALE = 2.0**-100


class Masters:
    def __init__(self, parameters: Sequence[Tensor], lows: Sequence[Tensor]) -> None:
        whole, self.weights = gathered(parameters, torch.float32)
        self._low, self._low_copies = gathered(lows, torch.int16)
        self._bits, self._lows = whole.view(torch.int32), list(lows)
        self._spare = self._bits + self._low
        joined = self._spare.view(torch.float32)
        # A parameter that was overwritten may not go with its remainder.
        torch.where(joined.bfloat16() == whole, joined, whole, out=whole)

    def store(self) -> None:
        """After the parameters have been rounded from the weights."""
        is_low_tie = torch.bitwise_and(self._bits, 0x1FFFF, out=self._spare).eq_(0x8000)
        self._low.copy_(self._bits.sub_(is_low_tie))
        copy_each(self._lows, self._low_copies)


class Moments:
    def __init__(
        self, codes: Sequence[Tensor], square_codes: Sequence[Tensor], scales: Sequence[Tensor]
    ) -> None:
        first, self.exp_avgs = gathered(codes, torch.float32, clears_gaps=True)
        second, self.exp_avg_sqs = gathered(square_codes, torch.float32, clears_gaps=True)
        joined = torch.cat(list(scales))
        self._targets = [*codes], [*square_codes], [*scales]
        self._scale_copies = joined.split_with_sizes([array.numel() for array in scales])
        self._scales = joined.view(-1, 2)
        self._m, self._v = first.view(-1, STATE_GROUP), second.view(-1, STATE_GROUP)
        self._spare = self._m.abs().sub_(254)
        self._m.div_(self._spare).mul_(-self._scales[:, :1])
        self._v.mul_(1 / 255).square_().mul_(self._scales[:, 1:])

    def store(self) -> None:
        m, v, spare = self._m, self._v, self._spare
        m_scale, v_scale = self._scales.split(1, dim=1)
        torch.amax(torch.abs(m, out=spare), dim=1, keepdim=True, out=m_scale)
        torch.amax(v, dim=1, keepdim=True, out=v_scale)
        self._scales.clamp_(min=_LEAST_SCALE)
        m.div_(spare.add_(m_scale)).mul_(254).round_()
        least = torch.sign(v, out=spare)  # a second moment never rounds to zero
        torch.maximum(v.div_(v_scale).sqrt_().mul_(255).round_(), least, out=v)
        sources = self.exp_avgs, self.exp_avg_sqs, self._scale_copies
        for targets, copies in zip(self._targets, sources, strict=True):
            copy_each(targets, copies)
