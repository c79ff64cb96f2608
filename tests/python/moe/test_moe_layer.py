import copy
import gc
import weakref

import pytest
import torch
from ebbtide import moe
from ebbtide._pager import paging
from torch.utils.checkpoint import checkpoint

VARIANTS = [
    {},
    {"gated": False, "activation": torch.nn.functional.gelu, "use_pre_softmax": True},
    {"shared_ffn_hidden_size": 5, "capacity_factor": 0.6},
    {"capacity_factor": 1.5, "pad_to_capacity": True, "scaling_factor": 2.0},
    {"gated": False, "activation": torch.nn.Identity(), "fix_router": True},
    {"score_function": "sigmoid", "use_expert_bias": True, "num_groups": 3, "group_topk": 2},
]


def make_layer(**options):
    torch.manual_seed(0)
    return moe.MoELayer(13, 7, 6, 2, **options)


def random_input(tokens=29, dtype=torch.float32):
    return torch.randn(tokens, 13, dtype=dtype, generator=torch.Generator().manual_seed(tokens))


def results(run, layer, x):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    output = run(x)
    output.float().square().sum().backward()
    return [output, x.grad, *(parameter.grad for parameter in layer.parameters())]


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def dense_forward(layer, x):
    """Every expert on every token, under autograd."""

    def mlp(first, second):
        product = x @ first
        width = len(second)
        hidden = layer.activation(product[:, :width])
        return (hidden * product[:, width:] if product.shape[1] > width else hidden) @ second

    probs = moe._routing.route_by(layer._rules, layer.router(x), layer.expert_bias, x.dtype).probs
    outputs = map(mlp, layer.experts.weight1, layer.experts.weight2)
    total = sum(probs[:, e, None] * output for e, output in enumerate(outputs))
    shared = layer.shared_expert
    return total if shared is None else total + mlp(shared.weight1[0], shared.weight2[0])


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("tokens", [0, 1, 29])
def test_matches_dense_experts(backend, options, tokens):
    layer, x = make_layer(**options), random_input(tokens)
    if layer.expert_bias is not None:
        layer.expert_bias[0] = -5
    got = results(layer, layer, x)
    torch.testing.assert_close(got, results(lambda x: dense_forward(layer, x), layer, x))
    assert all(gradient is not None for gradient in got)


@pytest.mark.parametrize("memory_level", [0, 1])
def test_reproduces_a_mixtral_block(memory_level):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    torch.manual_seed(0)
    config = MixtralConfig(hidden_size=32, intermediate_size=48, experts_implementation="eager")
    block = MixtralSparseMoeBlock(config)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    layer = moe.MoELayer(32, 48, num_experts=8, topk=2, memory_level=memory_level)
    layer.router.load_state_dict(block.gate.state_dict())
    layer.experts.load_grouped(block.experts.gate_up_proj.mT, block.experts.down_proj.mT)

    x = torch.randn(3, 17, 32)
    got, wanted = results(layer, layer, x), results(block, block, x)
    torch.testing.assert_close(got[:3], wanted[:3])
    torch.testing.assert_close(torch.stack(got[3:11]), block.experts.gate_up_proj.grad.mT)
    torch.testing.assert_close(torch.stack(got[11:]), block.experts.down_proj.grad.mT)
    assert torch.equal(layer.experts.grouped()[1], block.experts.down_proj.mT)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_both_levels_give_the_same_bits(options, dtype):
    layer, x = make_layer(**options, dtype=dtype), random_input(dtype=dtype)
    wanted = results(layer, layer, x)
    layer.memory_level = 1
    assert_equal(results(layer, layer, x), wanted)


@pytest.mark.parametrize("memory_level", [0, 1])
def test_autocast(memory_level):
    layer = make_layer(memory_level=memory_level, shared_ffn_hidden_size=4)
    half = copy.deepcopy(layer).bfloat16()
    output, *gradients = results(torch.autocast("cpu")(layer.forward), layer, random_input())
    assert output.dtype == torch.bfloat16
    wanted = results(half, half, random_input().bfloat16())
    assert_equal([output.float(), *gradients], [tensor.float() for tensor in wanted])


def saved_bytes(layer, x):
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *layer.parameters())}
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = layer(x)
    assert output.requires_grad
    return sum(size for address, size in sizes.items() if address not in given)


def test_what_each_level_keeps():
    layer = moe.MoELayer(256, 128, 4, 2, shared_ffn_hidden_size=64)
    x = torch.randn(64, 256, requires_grad=True)
    level_0 = saved_bytes(layer, x)
    layer.memory_level = 1
    level_1 = saved_bytes(layer, x)
    assert level_0 - level_1 == 64 * (2 * 256 + 128) * 4
    assert level_1 < 64 * 128  # the routing, and nothing as wide as a token


@pytest.mark.parametrize("frozen", [False, True])
def test_a_call_holds_nothing_else_and_dies_with_its_graph(frozen):
    layer = make_layer()
    layer.router.requires_grad_(not frozen)
    output = layer(random_input())
    handoff = weakref.ref(output.grad_fn.next_functions[0][0].handoff)

    def held():
        return sum(v.numel() for v in vars(handoff()).values() if isinstance(v, torch.Tensor))

    assert held() == 0
    output.sum().backward()
    assert held() == 0
    gc.disable()
    try:
        del output
        assert handoff() is None
    finally:
        gc.enable()


def test_experts_are_asked_for_one_by_one_and_idle_ones_never(monkeypatch):
    layer = make_layer(score_function="sigmoid", use_expert_bias=True)
    layer.expert_bias[[1, 4]] = 5
    events = []
    index = {matrix.data_ptr(): e for e, matrix in enumerate(layer.experts.weight1)}
    resident = paging.resident

    def note(first, second):
        events.append(f"hold {index[first.data_ptr()]}")
        return resident(first, second)

    monkeypatch.setattr(paging, "resident", note)
    for e in (1, 4):
        layer.experts.weight1[e].register_post_accumulate_grad_hook(
            lambda _, e=e: events.append(f"gradient {e}")
        )
    layer(random_input()).sum().backward()
    assert events == ["hold 1", "hold 4", "hold 4", "gradient 4", "hold 1", "gradient 1"]
    assert not layer.experts.weight2[0].grad.any()


def test_calls_may_interleave_and_backward_may_repeat():
    layer = make_layer()
    inputs = [random_input(tokens).requires_grad_() for tokens in (5, 9)]
    wanted = [results(layer, layer, x)[1:] for x in inputs]
    losses = [layer(x).square().sum() for x in inputs]
    for i in (0, 1, 0):
        leaves = [inputs[i], *layer.parameters()]
        assert_equal(list(torch.autograd.grad(losses[i], leaves, retain_graph=True)), wanted[i])


def test_only_some_gradients_are_wanted():
    layer, x = make_layer(), random_input()
    wanted = results(layer, layer, x)[2:]
    for parameter, gradient in zip(layer.parameters(), wanted, strict=True):
        layer.requires_grad_(False).zero_grad()
        parameter.requires_grad_()
        layer(x).square().sum().backward()
        assert_equal(parameter.grad, gradient)


def test_changing_a_weight_before_backward_is_noticed():
    layer = make_layer()
    output = layer(random_input())
    layer.experts.reset_parameters()
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.sum().backward()


def test_losses_reach_the_router_and_the_tracker():
    tracker = moe.LossTracker(2)
    losses = {"balance_loss_coefficient": 0.5, "z_loss_coefficient": 0.25}
    layer, x = make_layer(**losses, tracker=tracker, layer_index=1), random_input()
    layer.aux_loss_scale = 4.0
    got = results(layer, layer, x)[2]
    without = results(layer.eval(), layer, x)[2]

    logits = layer.router(x)
    balance, z = moe.balance_loss(logits, moe.route(logits, 2)), moe.z_loss(logits)
    (extra,) = torch.autograd.grad(2 * balance + z, layer.router.weight)
    torch.testing.assert_close(got, without + extra)
    assert tracker.report(0) == {"load_balancing_loss": balance.item() / 2, "z_loss": z.item() / 2}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_and_counts_once(use_reentrant):
    layer, x = make_layer(z_loss_coefficient=0.1, tracker=moe.LossTracker(1)), random_input()

    def outcome(run):
        return results(run, layer, x), layer.take_counts(), layer.tracker.report(0)

    got = outcome(lambda x: checkpoint(layer, x, use_reentrant=use_reentrant))
    assert_equal(got, outcome(layer))


def test_inside_a_compiled_model():
    layer, x = make_layer(), random_input()

    def run(x):
        return layer(x.sin()) + x

    assert_equal(results(torch.compile(run, backend="aot_eager"), layer, x), results(run, layer, x))


def test_the_bias_evens_out_the_load_and_stays_float32():
    layer = make_layer(score_function="sigmoid", use_expert_bias=True)
    layer.expert_bias += 1e-3
    assert_equal(layer.bfloat16().expert_bias, torch.full((6,), 1e-3))
    x, spreads = random_input(64, torch.bfloat16) + 1, []
    for _ in range(40):
        layer(x[:32]), layer(x[32:])
        spreads.append(layer._counts.max() - layer._counts.min())
        assert layer._counts.sum() == 128
        layer.update_expert_bias(rate=0.01)
    assert spreads[-1] < spreads[0] / 3


def test_wrong_uses_are_named():
    with pytest.raises(ValueError, match="memory_level"):
        make_layer(memory_level=2)
    with pytest.raises(ValueError, match="sigmoid only"):
        make_layer(use_expert_bias=True)
    with pytest.raises(ValueError, match="must be positive"):
        make_layer(shared_ffn_hidden_size=0)
    with pytest.raises(TypeError, match="capacity"):
        make_layer(capacity=1)
    layer = make_layer()
    with pytest.raises(ValueError, match=r"\[\.\.\., 13\]"):
        layer(torch.zeros(13, 2))
    with pytest.raises(ValueError, match="no bias"):
        layer.update_expert_bias()
    with pytest.raises(ValueError, match="weight2 must have the shape"):
        layer.experts.load_grouped(torch.zeros(6, 13, 14), torch.zeros(6, 13, 7))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(layer(random_input()).sum(), layer.router.weight, create_graph=True)


@pytest.mark.parametrize("gated", [False, True])
def test_an_activation_may_work_in_place_but_not_at_random(gated):
    def gradients(activation):
        torch.manual_seed(0)
        layer = moe.MoELayer(8, 5, 4, 2, gated=gated, activation=activation)
        layer(torch.randn(9, 8)).square().sum().backward()
        return [weight.grad for weight in layer.parameters()]

    in_place, plain = (gradients(torch.nn.SiLU(inplace)) for inplace in (True, False))
    assert all(map(torch.equal, in_place, plain))
    with pytest.raises(ValueError, match="is random"):
        gradients(torch.nn.Dropout(0.01))
