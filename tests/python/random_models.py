"""Small random models, made of the layers that users write, the odd ones too."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH, LENGTH, VOCABULARY = 256, 16, 999


class _WithGain(torch.autograd.Function):
    """Backward goes by an attribute of the weight that it has saved."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight[:LENGTH]

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        own = F.pad((gradient * x).sum(0), (0, 0, 0, len(weight) - LENGTH))
        return gradient * weight[:LENGTH], own * getattr(weight, "gain", 1.0)


class WeightWithAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.weight.gain = 0.25

    def forward(self, x):
        return _WithGain.apply(x, self.weight)


class BinaryConvolution(nn.Conv1d):
    """Has other numbers in its weight for the length of a forward."""

    def forward(self, x):
        real = self.weight.data
        self.weight.data = real.sign() / 16
        y = super().forward(x)
        self.weight.data = real
        return y


class Gated(nn.Module):
    """Full of operators that the plan may recompute."""

    def __init__(self, wide):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.gate, self.up = nn.Linear(WIDTH, wide), nn.Linear(WIDTH, wide)
        self.down = nn.Linear(wide, WIDTH)

    def forward(self, x):
        rounded = x.bfloat16().float()
        normed = rounded * rounded.square().mean(-1, keepdim=True).add(1).rsqrt()
        x = self.scale * normed.to(x.dtype)
        return self.down(F.silu(self.gate(x)) * (0.5 * self.up(x)))


def _with_own_forward(module):
    stock = module.forward
    module.forward = lambda x: stock(x).tanh()
    return module


def _square():
    return nn.Linear(WIDTH, WIDTH)


#: Each takes an inner width.
BODIES = {
    "mlp": lambda wide: nn.Sequential(nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)),
    "gated": Gated,
    "dropout": lambda _: nn.Sequential(_square(), nn.ReLU(inplace=True), nn.Dropout(0.1)),
    "transformer": lambda wide: nn.TransformerEncoderLayer(WIDTH, 4, wide, batch_first=True),
    "recurrent": lambda _: nn.GRU(WIDTH, WIDTH, batch_first=True),
    "batch norm": lambda _: nn.Sequential(
        nn.Conv1d(LENGTH, 64, 3, padding=1), nn.BatchNorm1d(64), nn.Conv1d(64, LENGTH, 1)
    ),
    "weight norm": lambda _: parametrizations.weight_norm(_square()),
    "spectral norm": lambda _: parametrizations.spectral_norm(_square()),
    "own forward": lambda _: _with_own_forward(_square()),
    "attribute": lambda _: WeightWithAttribute(),
    "binary": lambda _: BinaryConvolution(LENGTH, LENGTH, 65, padding=32),
}


class Block(nn.Module):
    def __init__(self, body, reentrant):
        super().__init__()
        self.body, self.reentrant = body, reentrant
        # Both move with this block, and no step changes them. So another thread may read the one
        # and write the other at any moment, and the result is still certain.
        self.constant = nn.Parameter(torch.randn(WIDTH, WIDTH), requires_grad=False)
        self.tally = nn.Parameter(torch.zeros(WIDTH, WIDTH), requires_grad=False)

    def forward(self, x):
        if self.reentrant is None or not x.requires_grad:
            return self._residual(x)
        return checkpoint(self._residual, x, use_reentrant=self.reentrant)

    def _residual(self, x):
        y = self.body(x)
        y = y[0] if isinstance(y, tuple) else y
        return F.layer_norm(x + y + self.constant[:LENGTH], (WIDTH,))


def random_model(seeded):
    """An embedding, blocks and a head."""
    names = [seeded.choice(["mlp", "gated"]), *seeded.choices(list(BODIES), k=seeded.randint(3, 5))]
    widths = [2100, *(seeded.choice([256, 1000]) for _ in names[1:])]  # one has several chunks
    blocks = [
        Block(BODIES[name](wide), reentrant=seeded.choice([None, None, True, False]))
        for name, wide in zip(names, widths, strict=True)
    ]
    blocks += seeded.sample(blocks, seeded.randint(0, 1))  # one may run twice
    seeded.shuffle(blocks)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    if seeded.random() < 0.5:
        model[-1].weight = model[0].weight
    return model.to(seeded.choice([torch.float32] * 3 + [torch.bfloat16]))
