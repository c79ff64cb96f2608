import dataclasses
import math
import random

import moe_reference as reference
import pytest
import torch
from ebbtide import moe
from ebbtide._pager import paging
from ebbtide.moe import _buffers, _operators, _portable
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:with topk=1")


@pytest.fixture
def routing():
    """Three tokens with the experts (2, 0), (1, 2) and (0, 1)."""
    return moe.route(torch.tensor([[1.0, 0, 2], [0, 2, 1], [2, 1, 0]]), 2)


def test_slots_are_sorted_stably(backend, routing):
    rows = moe.permute(torch.arange(3.0)[:, None], routing)
    assert rows.flatten().tolist() == [0, 2, 1, 2, 0, 1]


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_random_routings_match_the_reference(backend, dtype):
    torch.manual_seed(0)
    for seed in range(40):
        rng = random.Random(f"{seed} {dtype}")
        experts, options = reference.random_options(rng)
        routing = moe.route(reference.random_logits(rng, experts, dtype), **options)
        # Ranking by `kept` keeps the same slots.
        _, layout = reference.lay_out(routing.indices, routing.kept.float(), experts, options)
        width = rng.choice([0, 1, 7, 16, 37, 300])
        print(seed, tuple(routing.indices.shape), width, options)

        tokens = torch.randn(len(routing.indices), width, dtype=dtype, requires_grad=True)
        exact = tokens.detach().double().requires_grad_()
        compare(
            (moe.permute(tokens, routing), tokens),
            (exact[[token for _, token, _ in layout]], exact),
        )

        rows = torch.randn(len(layout), width, dtype=dtype, requires_grad=True)
        weights = routing.weights.requires_grad_()
        exact = [tensor.detach().double().requires_grad_() for tensor in (rows, weights)]
        compare(
            (moe.unpermute(rows, routing), rows, weights),
            (reference.unpermute(*exact, layout), *exact),
        )


def compare(got, wanted):
    """Each is an output and its inputs."""
    gradient = torch.randn_like(got[0])
    assert got[0].dtype == got[1].dtype
    reference.assert_close(got[0], wanted[0])
    ours = torch.autograd.grad(got[0], got[1:], gradient)
    theirs = torch.autograd.grad(wanted[0], wanted[1:], gradient.double())
    for our, their in zip(ours, theirs, strict=True):
        reference.assert_close(our, their)


def test_unpermute_adds_in_slot_order(backend):
    routing = moe.route(torch.tensor([[0.0, 2.0, 1.0]]), 3)
    routing = dataclasses.replace(routing, weights=torch.ones(1, 3))
    assert moe.unpermute(torch.tensor([[1.0], [2.0**30], [-(2.0**30)]]), routing).item() == 1


def test_fillers_and_dropped_slots_let_no_nan_through(backend):
    logits = torch.tensor([[1.0, 0.0], [2.0, 0.0]])
    routing = moe.route(logits, 1, use_pre_softmax=True, capacity_factor=1, pad_to_capacity=True)
    rows = torch.tensor([[1.0], [math.nan]], requires_grad=True)
    output = moe.unpermute(rows, routing)
    assert output.tolist() == [[0], [routing.weights[1]]]
    output.backward(torch.tensor([[math.nan], [1.0]]))
    assert rows.grad.tolist() == [[routing.weights[1]], [0]]


def whole_pass(logits, tokens, **options):
    routing = moe.route(logits, 2, **options)
    return moe.unpermute(moe.permute(tokens, routing).tanh(), routing)


def results(function, *inputs, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs, **options)
    output.square().sum().backward()
    return [output, *(tensor.grad for tensor in inputs)]


def random_inputs(tokens=19):
    torch.manual_seed(0)
    return torch.randn(tokens, 6), torch.randn(tokens, 21)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


LAYOUTS = {
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "row_gaps": lambda matrix: torch.cat([matrix, matrix, matrix], 1).chunk(3, 1)[1],
    "column_gaps": lambda matrix: matrix.repeat_interleave(2, 1)[:, 1::2],
    "one_row_repeated": lambda matrix: matrix[:1].expand(matrix.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(backend, layout):
    inputs = [LAYOUTS[layout](tensor) for tensor in random_inputs()]
    wanted = results(whole_pass, *(tensor.contiguous() for tensor in inputs))
    assert_equal(results(whole_pass, *inputs), wanted)


@pytest.mark.parametrize("layout", ["transposed", "row_gaps", "column_gaps"])
@pytest.mark.parametrize(("move", "rows"), [(moe.permute, 3), (moe.unpermute, 6)])
def test_out_is_filled_and_nothing_beside_it(backend, routing, layout, move, rows):
    source = LAYOUTS[layout](torch.randn(rows, 21))
    wanted = move(source, routing)
    out = LAYOUTS[layout](torch.zeros_like(wanted))
    version = out._version
    assert move(source, routing, out=out) is out
    assert torch.equal(out, wanted)
    assert out._base.count_nonzero() == out.numel()
    assert out._version > version


def test_large_results_are_streamed_correctly():
    logits, _ = random_inputs(2100)
    tokens = torch.randn(2100, 2064)
    routing = moe.route(logits, 2, capacity_factor=1.0, pad_to_capacity=True)
    row_tokens, slot_rows = moe._routing.lay_out(routing)
    rows = moe.permute(tokens, routing)
    assert torch.equal(rows, tokens[row_tokens])
    wanted = _portable.unpermute(rows, slot_rows, routing.weights)
    assert torch.equal(moe.unpermute(rows, routing), wanted)
    arguments = tokens, None, slot_rows, routing.weights, len(rows)
    wanted = _portable.unpermute_backward(*arguments)[0]
    assert torch.equal(_operators.unpermute_backward(*arguments)[0], wanted)


def test_mismatches_are_named(backend, routing):
    tokens, rows = torch.zeros(3, 4), torch.zeros(6, 4)
    with pytest.raises(ValueError, match=r"tokens must have the shape \(3, 4\)"):
        moe.permute(rows, routing)
    with pytest.raises(ValueError, match="has 6 rows, not 3"):
        moe.unpermute(tokens, routing)
    with pytest.raises(ValueError, match=r"out must have the shape \(6, 4\)"):
        moe.permute(tokens, routing, out=torch.zeros(5, 4))
    with pytest.raises(ValueError, match=r"out must have the shape \(3, 4\)"):
        moe.unpermute(rows, routing, out=torch.zeros(3, 3))
    with pytest.raises(TypeError, match=r"out must be torch\.float32"):
        moe.permute(tokens, routing, out=rows.half())
    with pytest.raises(ValueError, match="must be on cpu"):
        moe.permute(tokens.to("meta"), routing)
    with pytest.raises(ValueError, match="cannot record a gradient"):
        moe.permute(tokens.requires_grad_(), routing, out=rows)
    with torch.no_grad():
        moe.permute(tokens, routing, out=rows)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indices": torch.tensor([[2, 0], [1, 3], [0, 1]])}, "out of the range 0..2"),
        ({"indices": torch.tensor([[2, 0], [1, -1], [0, 1]])}, "out of the range 0..2"),
        ({"indices": torch.zeros(3, 2, dtype=torch.int64)}, "rows_per_expert"),
        ({"rows_per_expert": torch.tensor([2, 2, 2**62])}, "rows_per_expert"),
        ({"kept": torch.ones(2, 2, dtype=torch.bool)}, "kept"),
    ],
)
def test_an_edited_routing_is_refused(backend, routing, change, words):
    edited = dataclasses.replace(routing, **change)
    with pytest.raises(ValueError, match=words):
        moe.permute(torch.zeros(3, 4), edited)
    with pytest.raises(ValueError, match=words):
        moe.unpermute(torch.zeros(6, 4), edited)


def test_memory_that_cannot_be_used_is_refused(routing):
    rows = torch.zeros(6, 4)
    with pytest.raises(ValueError, match="overlap in memory"):
        moe.permute(rows[:3], routing, out=rows)
    with pytest.raises(ValueError, match="overlap each other"):
        moe.unpermute(rows, routing, out=torch.zeros(4).expand(3, 4))
    rows.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="freed or shrunk"):
        moe.unpermute(rows, routing)
    with pytest.raises(ValueError, match="freed or shrunk"):
        moe.permute(torch.zeros(3, 4), routing, out=rows)


def test_frozen_rows_or_weights(backend):
    logits, _ = random_inputs()
    rows = torch.randn(38, 5)

    def run(logits, rows):
        return moe.unpermute(rows, moe.route(logits, 2))

    _, grad_logits, grad_rows = results(run, logits, rows)
    assert_equal(results(lambda logits: run(logits, rows), logits)[1], grad_logits)
    assert_equal(results(lambda rows: run(logits, rows), rows)[1], grad_rows)


@pytest.mark.parametrize("options", [{}, {"use_pre_softmax": True}, {"score_function": "sigmoid"}])
def test_second_derivatives(options):
    def dense(logits, tokens, **options):
        weights = reference.choose(logits, {"topk": 2} | options)[1]
        return weights.square().sum(1, keepdim=True) * tokens.tanh()

    def fused(logits, tokens, **options):
        routing = moe.route(logits, 2, **options)
        routing = dataclasses.replace(routing, weights=routing.weights.square())
        return moe.unpermute(moe.permute(tokens, routing).tanh(), routing)

    def gradient_of(function):
        def gradient(*inputs):
            total = function(*inputs, **options).square().sum()
            return torch.cat(torch.autograd.grad(total, inputs, create_graph=True), 1)

        return results(gradient, *random_inputs())

    torch.testing.assert_close(gradient_of(fused), gradient_of(dense), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_autocast_changes_nothing(backend, dtype):
    inputs = [tensor.to(dtype) for tensor in random_inputs()]
    wanted = results(whole_pass, *inputs, use_pre_softmax=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(results(whole_pass, *inputs, use_pre_softmax=True), wanted)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def run(logits, tokens):
        return whole_pass(logits.round() + (logits - logits.detach()), tokens, capacity_factor=0.7)

    got = results(lambda *x: checkpoint(run, *x, use_reentrant=use_reentrant), *random_inputs())
    assert_equal(got, results(run, *random_inputs()))


@pytest.mark.parametrize(
    "options",
    [
        {"score_function": "sigmoid", "expert_bias": torch.linspace(0, 1, 6), "fix_router": True},
        {"capacity_factor": 0.8},
        {"capacity_factor": 1.1, "pad_to_capacity": True},
    ],
)
# A capacity makes shapes depend on data, which older versions trace only when asked to.
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_compiles_into_one_graph(options):
    def run(logits, tokens):
        return whole_pass(logits, tokens, **options)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (19, 30):
        assert_equal(
            results(compiled, *random_inputs(tokens)), results(run, *random_inputs(tokens))
        )


def test_out_compiles(routing):
    def run(tokens, rows, out):
        moe.unpermute(moe.permute(tokens, routing, out=rows), routing, out=out)

    tokens, out = torch.randn(3, 4), torch.zeros(3, 4)
    torch.compile(run, fullgraph=True, backend="aot_eager")(tokens, torch.zeros(6, 4), out)
    torch.testing.assert_close(out, tokens)


def test_operators_describe_themselves_truly(routing):
    row_tokens, slot_rows = moe._routing.lay_out(routing)
    tokens, rows = torch.randn(3, 3, requires_grad=True), torch.randn(6, 3, requires_grad=True)
    weights = routing.weights
    calls = {
        _operators.route: (tokens, None, *routing._rules),
        _operators.route_backward: (
            weights,
            tokens.detach(),
            routing.indices,
            routing.kept,
            1,
            1.0,
        ),
        _operators.sort: (routing.indices, routing.kept, routing.rows_per_expert, None),
        _operators.permute: (tokens, row_tokens),
        _operators.permute_into: (tokens.detach(), row_tokens, torch.zeros(6, 3)),
        _operators.permute_backward: (rows, row_tokens, 3),
        _operators.unpermute: (rows, slot_rows, weights),
        _operators.unpermute_into: (rows.detach(), slot_rows, weights, torch.zeros(3, 3)),
        _operators.unpermute_backward: (tokens.detach(), rows.detach(), slot_rows, weights, 6),
    }
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {
            "SUCCESS"
        }


class TestReusedPages:
    @pytest.fixture(autouse=True)
    def permute(self, routing):
        moe.empty_cache()
        tokens = torch.ones(3, 1 << 16)
        yield lambda: moe.permute(tokens, routing)
        moe.empty_cache()

    def test_a_freed_result_serves_the_next_call(self, permute):
        permute()
        assert permute().data_ptr() == _buffers._storages[0].data_ptr()
        assert len(_buffers._storages) == 1

    @pytest.mark.parametrize(
        "hold",
        [
            lambda rows: rows,
            lambda rows: rows[1:].detach(),
            torch.Tensor.numpy,
            torch.Tensor.untyped_storage,
            torch.utils.dlpack.to_dlpack,
            lambda rows: rows.requires_grad_().sin().grad_fn,
            lambda rows: rows.share_memory_().shape,
        ],
    )
    def test_a_result_that_anyone_may_read_is_left_alone(self, permute, hold):
        held = hold(permute())
        assert permute().data_ptr() != _buffers._storages[0].data_ptr()
        del held

    def test_a_result_can_be_shrunk_by_hand(self, permute):
        permute().untyped_storage().resize_(0)
        assert permute().eq(1).all()

    def test_the_cache_is_bounded(self, permute, monkeypatch):
        held = [permute() for _ in range(12)]
        assert len({rows.data_ptr() for rows in held}) == 12
        assert len(_buffers._storages) == _buffers._LIMIT_COUNT
        monkeypatch.setattr(_buffers, "_LIMIT_BYTES", 4 << 20)
        permute()
        assert len(_buffers._storages) == 2

    def test_it_steps_aside_for_a_session(self, permute, monkeypatch):
        permute()
        monkeypatch.setattr(paging, "pager", object())
        permute()
        assert not _buffers._storages
