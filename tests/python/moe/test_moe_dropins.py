import inspect

import pytest
import torch
from ebbtide import moe
from ebbtide.moe import megatron, mindspeed

OPTIONS = [{}, {"capacity_factor": 0.7}, {"capacity_factor": 1.3, "pad_to_capacity": True}]
INDICES = torch.tensor([[2, 0], [1, 2], [0, 1]])


def assert_same_pass(got, wanted, inputs):
    torch.testing.assert_close(got, wanted)
    gradient = torch.randn_like(wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, gradient), torch.autograd.grad(wanted, inputs, gradient)
    )


def random_inputs(tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, width, requires_grad=True) for width in (5, 9)]


@pytest.mark.parametrize("tokens", [0, 23])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("weigh_early", [False, True])
def test_megatron_round_trip(backend, tokens, options, weigh_early):
    logits, x = inputs = random_inputs(tokens)
    padded = "pad_to_capacity" in options
    routing = moe.route(logits, 3, **options)
    scales = torch.arange(1.0, 6.0)  # expert e multiplies by e + 1
    wanted = (routing.probs * scales).sum(1, keepdim=True) * x

    probs, dense_map = megatron.topk_routing_with_score_function(logits, 3)
    if options:
        probs, dense_map = megatron.apply_router_token_dropping(probs, dense_map, 3, **options)
    counts = dense_map.sum(0)
    rows, row_probs, row_tokens, offsets, same_counts = megatron.permute(
        x, dense_map, probs, counts.sum(), drop_and_pad=padded, tokens_per_expert=counts
    )
    assert offsets is None
    assert same_counts is counts
    assert torch.equal(rows, moe.permute(x, routing))
    assert torch.equal(rows, x[row_tokens])
    rows = rows * scales.repeat_interleave(dense_map.sum(0))[:, None]
    if weigh_early:
        got = megatron.unpermute(rows * row_probs[:, None], row_tokens, x.shape)
    else:
        got = megatron.unpermute(rows, row_tokens, x.shape, probs, dense_map, drop_and_pad=padded)
    assert_same_pass(got, wanted, inputs)


def test_megatron_cuts_or_fills_each_expert_when_padding():
    dense_map = torch.tensor([[True, False], [True, False], [True, True]])
    _, probs, row_tokens, _, _ = megatron.permute(
        torch.zeros(3, 1), dense_map, num_out_tokens=4, drop_and_pad=True
    )
    assert probs is None
    assert row_tokens.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(("count", "tokens"), [(None, [0, 1, 2]), (2, [0, 1]), (4, [0, 1, 2, 2])])
def test_megatron_gives_as_many_rows_as_are_asked_for(count, tokens):
    dense_map = torch.tensor([[True, False], [True, False], [False, True]])
    assert megatron.permute(torch.zeros(3, 1), dense_map, None, count)[2].tolist() == tokens


@pytest.mark.parametrize("options", OPTIONS[1:])
@pytest.mark.parametrize("policy", ["probs", "position"])
def test_routing_and_then_dropping_is_routing_under_a_capacity(options, policy):
    logits = random_inputs(23)[0].round()  # for ties
    options = options | {"drop_policy": policy}
    undropped = megatron.topk_routing_with_score_function(logits, 3)
    got = megatron.apply_router_token_dropping(*undropped, 3, **options)
    wanted = mindspeed.topk_softmax_with_capacity(logits, 3, **options)
    torch.testing.assert_close((*got, undropped[1].sum(0)), wanted, rtol=0, atol=0)


def test_unset_options_follow_megatron():
    logits, _ = random_inputs(7)
    wanted, unset = moe.route(logits, 2), {"num_groups": 3, "scaling_factor": 0}
    assert torch.equal(megatron.topk_softmax_with_capacity(logits, 2, **unset)[0], wanted.probs)
    got = megatron.topk_routing_with_score_function(logits, 2, dense_output=True, **unset)
    torch.testing.assert_close(got, (wanted.weights, wanted.indices), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 23])
def test_mindspeed_round_trip(backend, tokens):
    logits, x = inputs = random_inputs(tokens)
    routing = moe.route(logits, 3)
    rows, slots = mindspeed.permute(x, routing.indices.int())
    assert torch.equal(rows, moe.permute(x, routing))
    assert torch.equal(mindspeed.unpermute(rows, slots, x.shape), x.repeat_interleave(3, 0))
    scales = torch.arange(1.0, len(rows) + 1)[:, None] / 10
    got = mindspeed.unpermute(rows * scales, slots, x.shape, routing.weights, routing.indices)
    again = moe.route(logits, 3)
    assert_same_pass(got, moe.unpermute(moe.permute(x, again) * scales, again), inputs)


def test_mindspeed_cuts_rows_off():
    x = torch.tensor([[1.0], [10.0], [100.0]])
    assert mindspeed.permute(x, INDICES)[1].tolist() == [1, 4, 2, 5, 0, 3]
    assert mindspeed.permute(x, torch.tensor([2**63 - 1, 1, 0]), 2)[1].tolist() == [2, 1]
    rows, slots = mindspeed.permute(x, INDICES, num_out_tokens=4)
    assert mindspeed.unpermute(rows, slots, x.shape, torch.ones(3, 2)).tolist() == [
        [1],
        [10],
        [200],
    ]
    unsummed = mindspeed.unpermute(rows, slots, x.shape, routing_map=INDICES)
    assert unsummed.flatten().tolist() == [0, 1, 10, 0, 100, 100]


X, ROWS, SLOTS = torch.zeros(3, 4), torch.zeros(6, 4), torch.arange(6)
MAP = ~torch.eye(3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (megatron.permute, (X, INDICES), "must be a boolean"),
        (megatron.permute, (ROWS, MAP), "routing_map must have the shape"),
        (megatron.permute, (X, MAP, torch.ones(3, 2)), "probs must have the shape"),
        (megatron.permute, (X, MAP, None, 7, False, True), "equal shares"),
        (megatron.permute, (X, MAP, None, 10), "num_out_tokens"),
        (megatron.apply_router_token_dropping, (MAP.float(), MAP, 2, 0), "capacity_factor"),
        (megatron.apply_router_token_dropping, (MAP.float(), MAP, 2, 1, "x"), "drop_policy"),
        (megatron.unpermute, (ROWS, SLOTS // 2, X.shape, X, INDICES), "must be a boolean"),
        (megatron.unpermute, (ROWS, SLOTS // 2, X.shape, MAP.float()), "needs the routing_map"),
        (megatron.unpermute, (ROWS, SLOTS // 2, X.shape, MAP.float(), ~MAP), "3 rows, not 6"),
        (megatron.unpermute, (ROWS, SLOTS, X.shape), "out of the range 0..2"),
        (megatron.unpermute, (ROWS, SLOTS // 2, (3, 5)), "restore_shape"),
        (mindspeed.permute, (X, MAP), "must be integer indices"),
        (mindspeed.permute, (X, -INDICES), "negative index"),
        (mindspeed.permute, (X, INDICES, -1), "num_out_tokens"),
        (mindspeed.permute, (ROWS, INDICES), "routing_map must have the shape"),
        (mindspeed.unpermute, (ROWS, SLOTS, X.shape, MAP.float(), MAP), "must be integer indices"),
        (mindspeed.unpermute, (ROWS, SLOTS, X.shape, MAP.float(), INDICES), "probs must have"),
        (mindspeed.unpermute, (ROWS, SLOTS + 1, X.shape), "out of the range 0..5"),
        (mindspeed.unpermute, (ROWS, SLOTS // 2, X.shape), "twice"),
        (mindspeed.unpermute, (ROWS, SLOTS[:5], X.shape), "sorted_indices must have the shape"),
    ],
)
def test_wrong_arguments_are_named(function, arguments, words):
    with pytest.raises(ValueError, match=words):
        function(*arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "option"),
    [
        (megatron.topk_routing_with_score_function, (X, 2), {"router_replay": object()}),
        (megatron.topk_routing_with_score_function, (X, 2), {"precomputed_indices": INDICES}),
        (megatron.permute, (X, MAP, MAP.float(), 6, True, False, MAP.sum(0)), {"align_size": 16}),
        (megatron.unpermute, (ROWS, SLOTS // 2, X.shape), {"pad_offsets": SLOTS}),
    ],
)
def test_megatrons_further_options_are_refused(function, arguments, option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        function(*arguments, **option)


def test_stages_give_the_gradients_of_one_graph():
    x, weight = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    order = torch.tensor([3, 0, 1, 2])
    wanted = torch.autograd.grad((x.sin() * weight)[order].exp().sum(), (x, weight))

    with torch.no_grad():
        first, cut_x = mindspeed.forward_func(torch.sin, x)
        second, (cut_first, cut_weight), same_order, _ = mindspeed.forward_func(
            lambda pair, order, _: (pair[0] * pair[1])[order].exp(), ((first, weight), order, None)
        )
    assert cut_x is x
    assert cut_weight is weight
    assert same_order is order
    mindspeed.backward_func(second, torch.ones(4))
    mindspeed.backward_func(first, None)
    mindspeed.backward_func(cut_x, torch.ones(4))
    assert x.grad is None
    mindspeed.backward_func(first, (cut_first.grad,))
    torch.testing.assert_close((x.grad, weight.grad), wanted)


ROUTER = (
    "logits topk capacity_factor pad_to_capacity drop_policy use_pre_softmax num_groups group_topk "
    "scaling_factor deterministic_mode score_function expert_bias"
)
METRICS = "loss_scale iteration writer wandb_writer total_loss_dict per_layer_logging"
UNPERMUTE = "permuted_tokens sorted_indices restore_shape probs routing_map"


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (megatron.topk_softmax_with_capacity, ROUTER),
        (
            megatron.topk_routing_with_score_function,
            "logits topk use_pre_softmax num_groups group_topk scaling_factor score_function "
            "expert_bias fused router_replay dense_output precomputed_indices qb_histogram "
            "qb_bin_bounds topk_indices allow_batch_invariant_sigmoid_topk",
        ),
        (
            megatron.apply_router_token_dropping,
            "routing_probs routing_map router_topk capacity_factor drop_policy pad_to_capacity",
        ),
        (
            megatron.permute,
            "tokens routing_map probs num_out_tokens fused drop_and_pad tokens_per_expert "
            "align_size return_batch_invariant_inverse_map",
        ),
        (
            megatron.unpermute,
            f"{UNPERMUTE} fused drop_and_pad pad_offsets batch_invariant_inverse_map "
            "ep_invariant_combine",
        ),
        (
            megatron.track_moe_metrics,
            f"{METRICS} force_initialize track_names num_layers num_moe_layers moe_layer_freq "
            "mtp_num_layers pg_collection",
        ),
        (mindspeed.topk_softmax_with_capacity, ROUTER),
        (mindspeed.permute, "tokens routing_map num_out_tokens"),
        (mindspeed.unpermute, UNPERMUTE),
        (mindspeed.track_moe_metrics, METRICS),
        (mindspeed.forward_func, "func inputs"),
        (mindspeed.backward_func, "func_tensor gradinputs"),
    ],
)
def test_arguments_have_the_names_and_order_of_the_originals(function, names):
    assert list(inspect.signature(function).parameters) == names.split()
