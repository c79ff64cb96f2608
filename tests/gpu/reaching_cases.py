"""Ordinary calls work on a weight that has left, and it leaves again when its use ends."""

import functools
import warnings

import ebbtide
import gpu_training
import torch
import torch.nn.functional as F
from gpu_cases import push_out_the_weights, trained
from gpu_training import (
    assert_same_as_plain,
    assert_same_tensors,
    device,
    on_host,
    one_pass,
    open_session,
    plain,
    update,
)
from registry import case
from torch import nn
from torch.utils.checkpoint import checkpoint


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


def given_as_data(kind, source):
    twin = kind(torch.empty(0, device=device()))
    twin.data = source
    return twin


def scripted(weight):
    return torch.jit.CompilationUnit("def f(x):\n    return x * 1\n").f(weight)


#: What each makes of a weight, the class of that, and whether it shares the weight's memory.
CONSTRUCTORS = {
    "tensor": (torch.tensor, torch.Tensor, False),
    "as_tensor": (lambda w: torch.as_tensor(w, device="cpu"), torch.Tensor, False),
    "asarray": (lambda w: torch.asarray(w, copy=True, requires_grad=False), torch.Tensor, False),
    "new_tensor": (lambda w: torch.ones(1, device=device()).new_tensor(w), torch.Tensor, False),
    "nested_tensor": (lambda w: torch.nested.nested_tensor([w])[0], torch.Tensor, False),
    "TorchScript": (scripted, torch.Tensor, False),
    "set_": (lambda w: torch.empty(0, device=device()).set_(w.detach()), torch.Tensor, True),
    "new": (lambda w: torch.empty(0, device=device()).new(w), torch.Tensor, True),
    "Variable": (torch.autograd.Variable, torch.Tensor, True),
    "data": (lambda w: given_as_data(nn.Parameter, w.data), nn.Parameter, True),
    "data of a subclass": (lambda w: given_as_data(TaggedParameter, w), TaggedParameter, True),
    "Parameter": (nn.Parameter, nn.Parameter, True),
    "Parameter of a view": (lambda w: nn.Parameter(w.detach()), nn.Parameter, True),
    "subclass of Parameter": (TaggedParameter, TaggedParameter, True),
    "as_subclass": (lambda w: w.as_subclass(Tagged), Tagged, True),
}


@case(False, True)
def constructors_take_a_weight_that_has_left(overlap):
    with (
        trained(overlap=overlap) as (_, model, optimizer),
        warnings.catch_warnings(action="ignore"),  # of better spellings
    ):
        weight = model.layers[0].mlp.up.weight
        for name, (construct, kind, is_alias) in CONSTRUCTORS.items():
            if overlap:
                optimizer.step()
            else:
                push_out_the_weights(model)
                on_host(model.layers[1:].state_dict())
            made = construct(weight)
            assert kind in type(made).__mro__, name
            before = on_host({0: weight})[0]
            weight.detach().neg_()
            push_out_the_weights(model)
            assert torch.equal(made.detach().cpu(), -before if is_alias else before), name
            del made
        update(model, optimizer)
        one_pass(model)


def chain(kind=nn.Sequential):
    """Mostly weights."""
    width = 2 * gpu_training.scale.width
    return kind(*(nn.Linear(width, width) for _ in range(8 * gpu_training.scale.depth)))


def rows():
    return torch.randn(4, 2 * gpu_training.scale.width, device=device(), requires_grad=True)


def with_gradient_penalty(model):
    loss = model(x := rows()).square().sum()
    loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return loss


def through_chain(model):
    loss = model(rows()).square().sum()
    loss.backward()
    return loss


@case()
def a_gradient_penalty_pages_weights():
    assert_same_as_plain(chain, with_gradient_penalty, share=0.2, steps=2)


class Forces(nn.Sequential):
    def forward(self, x):
        (force,) = torch.autograd.grad(self[0](x).square().sum(), x)
        return super().forward(force)


@case()
def backward_inside_forward_ends_no_step():
    with open_session(plain().peak_bytes) as session:
        model = chain(Forces)
        session.attach(model)
        for _ in range(2):
            through_chain(model)
        assert session.report().device.steps == 2


class FrozenAndBorrowed(nn.Sequential):
    """Checkpoints around frozen weights, which it uses outside their modules."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.requires_grad_(False)[0].bias.requires_grad_()

    def forward(self, x):
        for layer in self:
            x = checkpoint(self.through, layer, x, use_reentrant=False)
        return x

    @staticmethod
    def through(layer, x):
        return F.linear(x @ layer.weight, layer.weight, layer.bias).tanh()


@case()
def a_weight_that_a_checkpoint_borrows_leaves_again():
    make_model = functools.partial(chain, FrozenAndBorrowed)
    assert_same_as_plain(make_model, through_chain, share=0.6, steps=2)


def compiled_function(model, x):
    def loss(x):
        return (model(x) @ model[0].weight).sum()

    torch.compile(loss, backend="eager")(x).backward()
    return model[0].weight.grad


def strict_export(model, x):
    return torch.export.export(model, (x,), strict=True).module()(x)


def gradient_of_each_row(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    weights = {name: weight.detach() for name, weight in model[:1].named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)["0.weight"]


TRACERS = {f.__name__: f for f in (gradient_of_each_row, compiled_function, strict_export)}


@case("gradient_of_each_row", thorough=("compiled_function", "strict_export"))
def a_tracer_takes_weights_that_have_left(name):
    def run(device_memory):
        with open_session(device_memory) as session:
            torch.manual_seed(0)
            model = chain()[:3]
            optimizer = ebbtide.AdamW(model.parameters())
            if session:
                others = chain()  # which pushes the model's weights out
                session.attach(nn.ModuleList([model, others]), optimizer)
                on_host(others.state_dict())
            else:
                model.to(device())
            torch.manual_seed(1)
            return on_host({name: TRACERS[name](model, rows().detach())})

    wanted = run(None)
    assert_same_tensors(run(int(0.15 * plain(chain, through_chain, steps=1).peak_bytes)), wanted)
