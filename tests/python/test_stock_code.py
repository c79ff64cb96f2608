"""Parts of PyTorch that saved-tensor hooks and module hooks would otherwise disturb."""

import copy
import gc
import weakref

import ebbtide
import numpy
import pytest
import torch
from checkpoint_helpers import is_same
from fault_helpers import EVERYTHING
from torch import nn
from torch.autograd import forward_ad
from torch.utils import checkpoint

WIDTH = 96  # the least whose square can be paged


class Layer(nn.Linear):
    def __init__(self, compute):
        super().__init__(WIDTH, WIDTH)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


def plainly(layer, x):
    return nn.Linear.forward(layer, x).tanh()


def differentiate(model, x):
    model(x).square().sum().backward()


def assert_same_with_no_session(compute=plainly, work=differentiate):
    def run(session):
        torch.manual_seed(0)
        model = nn.Sequential(Layer(compute), Layer(compute))
        if session:
            session.attach(model, policy=EVERYTHING)
        x = torch.randn(WIDTH, WIDTH, requires_grad=True)
        seen = work(model, x)
        tensors = [x, *model.parameters()]
        return copy.deepcopy([seen, *([t.detach(), t.grad, vars(t)] for t in tensors)])

    wanted = run(None)
    with ebbtide.Session("100%") as session:
        assert is_same(run(session), wanted)


class Noting(torch.autograd.Function):
    """Works with what has been attached to the tensors that it saved."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, None, weight, bias)
        ctx.weight = weight
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx, gradient):
        x, _, weight, bias = ctx.saved_tensors
        assert weight is ctx.weight
        weight.main_grad = weight.main_grad + gradient.T @ x * x.scale
        bias.main_grad = gradient.sum(0)
        return gradient @ weight, None, None


def attributes(layer, x):
    layer.weight.main_grad, x = 1, x * 2
    x.scale = 3
    return Noting.apply(x, layer.weight, layer.bias)


def binary_weight(layer, x):
    real, layer.weight.data = layer.weight.data, layer.weight.data.sign()
    y = x @ layer.weight
    layer.weight.data = real
    return y


def binary_input(layer, x):
    """The product has saved its input, which changes, and `tanh` its output, which does not."""
    x = x.tanh()
    y = x @ layer.weight
    x.data = x.data.sign()
    return y.tanh()


def input_changed_much_later(layer, x):
    y = x = x + 1
    for _ in range(3):
        y = (y @ layer.weight).tanh()
    x.data = x.data * 2
    return y


def selectively(layer, x):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    return checkpoint.checkpoint(plainly, layer, x, use_reentrant=False, context_fn=contexts)


def forces(layer, x):
    return torch.func.grad(lambda x: plainly(layer, x).sum())(x)


def jacobians(layer, x):
    inner = nn.Sequential(Layer(plainly))
    weights = {"0.weight": layer.weight, "0.bias": layer.bias}
    rows = torch.vmap(
        torch.func.jacrev(lambda row: torch.func.functional_call(inner, weights, row))
    )
    return rows(x[:2]).sum(0) + x


LAYERS = {
    "attributes": attributes,
    "binary weight": binary_weight,
    "binary input": binary_input,
    "input changed much later": input_changed_much_later,
    "selective checkpointing": selectively,
    "func.grad": forces,
    "func.jacrev": jacobians,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_inside_a_forward(layer):
    assert_same_with_no_session(LAYERS[layer])


@pytest.mark.parametrize("layer", ["selective checkpointing", "func.jacrev"])
def test_inside_a_forward_under_autocast(layer):
    assert_same_with_no_session(LAYERS[layer], torch.autocast("cpu")(differentiate))


def by_jvp(model, x):
    torch.func.jvp(model, (x,), (x,))[1].square().sum().backward()


def by_dual_numbers(model, x):
    with forward_ad.dual_level():
        forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent.sum().backward()


def per_sample(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x.detach()[:4])


def data_replaced_before_backward(model, x):
    model[0].compute = model[1].compute = lambda layer, x: x @ layer.weight
    loss = model(x).square().sum()
    x.data, model[1].weight.data = x.data * 2, model[1].weight.data * 3
    loss.backward()


def swapped(model, x):
    differentiate(model, x)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(x.detach().clone()))
    torch.utils.swap_tensors(model[0].weight, model[1].weight)
    for _ in range(2):
        differentiate(model, x)


def converted_by_swapping(model, x):
    differentiate(model, x)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().float().load_state_dict(copy.deepcopy(model.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    differentiate(model, x)


def exported(strict):
    return lambda model, x: torch.export.export(model, (x,), strict=strict).module()(x).detach()


AROUND = {
    "jvp": by_jvp,
    "dual numbers": by_dual_numbers,
    "per-sample gradients": per_sample,
    "data replaced before backward": data_replaced_before_backward,
    "swap_tensors": swapped,
    "conversion by swapping": converted_by_swapping,
    "export": exported(strict=False),
    "strict export": exported(strict=True),
}


@pytest.mark.parametrize("work", AROUND)
def test_around_a_model(work):
    assert_same_with_no_session(work=AROUND[work])


def test_a_function_gets_its_own_tensors_after_the_session_too():
    model = nn.Sequential(Layer(attributes), Layer(attributes))
    with ebbtide.Session("100%") as session:
        session.attach(model, policy=EVERYTHING)
        loss = model(torch.ones(WIDTH, WIDTH)).sum()
    loss.backward()
    assert model[0].weight.main_grad.shape == (WIDTH, WIDTH)


def test_a_swapped_weight_still_has_its_gradient_paged():
    with ebbtide.Session("100%") as session:
        model = Layer(plainly)
        session.attach(model)
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(WIDTH, WIDTH)))
        differentiate(model, torch.ones(1, WIDTH))
        assert session.report().gradients.resident_bytes >= model.weight.nbytes


def test_a_graph_that_is_dropped_goes_without_the_collector():
    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, again):
            y = Nested.apply(x, False) if again else x + 1
            ctx.save_for_backward(y)
            return y

    with ebbtide.Session("100%") as session:
        model = Layer(lambda layer, x: Nested.apply(plainly(layer, x), True))
        session.attach(model)
        gc.disable()
        try:
            outputs = [weakref.ref(model(torch.ones(rows, WIDTH))) for rows in (1, WIDTH)]
        finally:
            gc.enable()
        assert [output() for output in outputs] == [None, None]


@pytest.mark.parametrize("source", ["file", "array", "exported array", "dlpack"])
def test_attach_cuts_no_view(source, tmp_path):
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    if source == "file":
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        views = model.state_dict()
    elif source == "array":
        views = {"weight": numpy.ones((WIDTH, WIDTH), dtype="float32")}
        model.weight = nn.Parameter(torch.from_numpy(views["weight"]))
    else:
        export = numpy.from_dlpack if source == "dlpack" else torch.Tensor.numpy
        views = {"weight": export(model.weight.detach())}
    optimizer = ebbtide.AdamW(model.parameters(), lr=0.1, overlap=True)
    with ebbtide.Session("100%") as session:
        session.attach(model, optimizer)
        can_move = source == "file" and hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        assert bool(session.report().parameters.total_bytes) == can_move
        differentiate(model, torch.ones(1, WIDTH))
        optimizer.step()
        assert views["weight"].tolist() == model.weight.tolist()
