"""Ways to keep tensors for backward other than autograd's own, and weights that wrap others."""

import contextlib
import functools
import inspect

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def plainly(layer, x):
    return layer(x)


def by_keyword(layer, x):
    return checkpoint(layer, input=x, use_reentrant=False)


def by_partial(layer, x):
    return checkpoint(functools.partial(layer, x), use_reentrant=False)


def selectively(layer, x):
    kept = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    name = "respect_saved_tensors_hooks"
    options = {name: False} if name in inspect.signature(checkpoint).parameters else {}
    return checkpoint(layer, x, use_reentrant=False, context_fn=kept, **options)


def halved_inside(layer, x):
    with saved_tensors_hooks(lambda t: (t.dtype, t.half()), lambda kept: kept[1].to(kept[0])):
        return layer(x)


def mean_square(model, x, around=contextlib.nullcontext):
    with around():
        return model(x).square().mean()


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


#: How each layer is called, and the loss.
GRAPHS = {
    "keyword": (by_keyword, mean_square),
    "partial": (by_partial, mean_square),
    "selective": (selectively, mean_square),
    "own_hooks": (halved_inside, mean_square),
    "save_on_cpu": (plainly, functools.partial(mean_square, around=save_on_cpu)),
    "create_graph": (plainly, gradient_penalty),
}


class Stack(nn.Module):
    def __init__(self, call, depth, width=16):
        super().__init__()
        self.call = call
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


class Int8(torch.Tensor):
    """A weight that wraps its codes and its scale, as torchao's do."""

    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Int8(**parts)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        aten, first = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.t.default):
            return Int8(func(first.codes), first.scale)
        if func is aten._to_copy.default:
            return Int8(first.codes.to(kwargs["device"]), first.scale.to(kwargs["device"]))
        args = [arg.codes * arg.scale if isinstance(arg, Int8) else arg for arg in args]
        return func(*args, **(kwargs or {}))


def quantized(depth, width):
    """Frozen layers, between two that train."""
    layers = [nn.Linear(width, width, bias=False) for _ in range(depth + 2)]
    for layer in layers[1:-1]:
        scale = layer.weight.detach().abs().max() / 127
        codes = (layer.weight.detach() / scale).to(torch.int8)
        layer.weight = nn.Parameter(Int8(codes, 1.7 * scale), requires_grad=False)
    return nn.Sequential(*layers)
