"""Experts that are spread over two ranks, against one layer that holds them all."""

import contextlib
import copy
import sys
import types
from unittest import mock

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
from ebbtide import moe
from ebbtide.moe import _staged_mlp, megatron, mindspeed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.utils.checkpoint import checkpoint

WIDTH, EXPERTS = 8, 6


def layers(**options):
    """The same layer twice: whole, and spread over the ranks."""
    for group in None, dist.group.WORLD:
        torch.manual_seed(0)
        yield moe.MoELayer(WIDTH, 5, EXPERTS, 2, expert_parallel_group=group, **options)


def batches(lengths=(9, 14), dtype=torch.float32, seed=1):
    torch.manual_seed(seed)
    return [torch.randn(length, WIDTH, dtype=dtype, requires_grad=True) for length in lengths]


def pairs(spread, whole):
    """Each parameter with its twin, and whether it is an expert's."""
    for name, parameter in spread.named_parameters():
        owner, _, seat = name.rpartition(".")
        if is_expert := owner.startswith("experts."):
            name = f"{owner}.{spread.local_experts[int(seat)]}"
        yield parameter, whole.get_parameter(name), is_expert


def assert_same_gradients(spread, whole, **tolerances):
    """`whole` has had the sum of the ranks' losses."""
    for ours, theirs, is_expert in pairs(spread, whole):
        assert torch.equal(ours, theirs)
        if theirs.grad is None:
            assert ours.grad is None
            continue
        total = ours.grad * 2 if is_expert else ours.grad.clone()
        if not is_expert:
            dist.all_reduce(total)
        torch.testing.assert_close(total, theirs.grad, **tolerances)


def compare(whole, spread, inputs, run=None, **tolerances):
    own = inputs[dist.get_rank()]
    twin = own.detach().requires_grad_(own.requires_grad)
    outputs = [whole(batch) for batch in inputs]
    sum(output.float().square().sum() for output in outputs).backward()
    output = (run or spread)(twin)
    output.float().square().sum().backward()
    torch.testing.assert_close(output, outputs[dist.get_rank()], **tolerances)
    torch.testing.assert_close(twin.grad, own.grad, **tolerances)
    assert_same_gradients(spread, whole, **tolerances)


@pytest.mark.parametrize("memory_level", [0, 1])
@pytest.mark.parametrize("lengths", [(9, 14), (0, 7), (1, 0), (0, 0)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"gated": False},
        {"shared_ffn_hidden_size": 3, "z_loss_coefficient": 0.1, "balance_loss_coefficient": 0.1},
        {"capacity_factor": 0.6, "score_function": "sigmoid", "shared_ffn_hidden_size": 3},
        {"capacity_factor": 1.2, "pad_to_capacity": True},
    ],
    ids=["plain", "shared", "capacity", "padded"],
)
@ranks.case
def test_outputs_and_gradients_are_those_of_one_layer(options, lengths, memory_level):
    compare(*layers(memory_level=memory_level, **options), batches(lengths))


@pytest.mark.parametrize("autocast", [False, True])
@ranks.case
def test_bfloat16(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", enabled=autocast):
        compare(*layers(dtype=dtype), batches(dtype=dtype), rtol=0.05, atol=0.02)


@ranks.case
def test_a_rank_that_receives_nothing_gets_zero_gradients():
    whole, spread = layers(score_function="sigmoid", use_expert_bias=True)
    for layer in whole, spread:
        layer.expert_bias[:3] = 9
    compare(whole, spread, batches())
    has_gradient = any(weight.grad.any() for weight in spread.experts.parameters())
    assert has_gradient == (dist.get_rank() == 0)


@pytest.mark.parametrize(
    "frozen", [["router"], ["experts"], ["router", "experts.weight1.0", "experts.weight2.0"]]
)
@pytest.mark.parametrize("constant_inputs", [[0], [0, 1]], ids=str)
@ranks.case
def test_ranks_may_need_different_gradients(frozen, constant_inputs):
    whole, spread = layers()
    for name, parameter in whole.named_parameters():
        parameter.requires_grad_(not name.startswith(tuple(frozen)))
    for ours, theirs, _ in pairs(spread, whole):
        ours.requires_grad_(theirs.requires_grad)
    inputs = batches()
    for rank in constant_inputs:
        inputs[rank].requires_grad_(False)
    compare(whole, spread, inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@ranks.case
def test_the_layer_may_be_checkpointed(reentrant):
    whole, spread = layers()
    compare(whole, spread, batches(), lambda x: checkpoint(spread, x, use_reentrant=reentrant))
    assert torch.equal(spread.take_counts(), whole.take_counts())


@ranks.case
def test_calls_interleave_and_run_backward_twice():
    whole, spread = layers(shared_ffn_hidden_size=3)
    losses = []
    for seed in range(3):
        inputs = batches((3 + seed, 8), seed=seed)
        (2 * sum(whole(batch).sum() for batch in inputs)).backward()
        losses.append(spread(inputs[dist.get_rank()]).sum())
    for index in 1, 0, 2, 2, 0, 1:
        losses[index].backward(retain_graph=True)
    assert_same_gradients(spread, whole)


@ranks.case
def test_rows_travel_while_an_expert_runs_backward(monkeypatch):
    _, spread = layers()
    loss = spread(batches((40, 40))[dist.get_rank()]).sum()
    unawaited, seen = set(), []
    start, compute = dist.all_to_all_single, _staged_mlp.expert_backward

    def watched_start(*arguments, **options):
        work = start(*arguments, **options)
        unawaited.add(work)
        return types.SimpleNamespace(wait=lambda: (work.wait(), unawaited.remove(work)))

    def watched_compute(*arguments):
        seen.append(len(unawaited))
        return compute(*arguments)

    monkeypatch.setattr(dist, "all_to_all_single", watched_start)
    monkeypatch.setattr(_staged_mlp, "expert_backward", watched_compute)
    loss.backward()
    # The next expert's inputs, gradients and weights; the previous one's two results.
    assert seen == [3, 3 + 2, 2]
    assert not unawaited


@ranks.case
def test_ddp_gives_every_parameter_the_mean_gradient():
    whole, spread = layers(shared_ffn_hidden_size=3)
    moe.exclude_experts_from_ddp(spread)
    model = DistributedDataParallel(spread, bucket_cap_mb=1e-4)
    for seed in range(4):
        inputs = batches(seed=seed)
        (sum(whole(batch).square().sum() for batch in inputs) / 2).backward()
        with model.no_sync() if seed % 2 == 0 else torch.enable_grad():
            model(inputs[dist.get_rank()]).square().sum().backward()
    for ours, theirs, _ in pairs(spread, whole):
        assert torch.equal(ours, theirs)
        torch.testing.assert_close(ours.grad, theirs.grad)
    norms = [ebbtide.AdamW(layer.parameters()).clip_grad_norm_(1) for layer in (spread, whole)]
    torch.testing.assert_close(*norms)


def with_ddp(layer, **options):
    moe.exclude_experts_from_ddp(layer)
    return DistributedDataParallel(layer, **options)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"foreach": False}, {"norm_type": "inf"}, {"norm_type": 0}], ids=str
)
@ranks.case
def test_stock_clipping_covers_the_experts_of_all_ranks(options, paged):
    whole, spread = layers(shared_ffn_hidden_size=3)
    spread.migrate_experts(None, [1, 0, 0, 1, 0, 1])
    model = with_ddp(spread)
    with ebbtide.Session("4GiB") if paged else contextlib.nullcontext() as session:
        if paged:
            session.attach(model)
        model(batches()[dist.get_rank()]).square().sum().backward()
        for ours, theirs, _ in pairs(spread, whole):
            theirs.grad = ours.grad.clone()
        for weight in whole.experts.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad)
        for measure in (
            lambda layer: get_total_norm(layer.parameters(), **options),
            lambda layer: get_total_norm([w.grad for w in layer.parameters()], **options),
            lambda layer: clip_grad_norm_(layer.parameters(), 0.01, **options),
        ):
            assert measure(spread) == measure(whole)
        for ours, theirs, _ in pairs(spread, whole):
            assert torch.equal(ours.grad, theirs.grad)


@ranks.case
def test_one_expert_matrix_has_its_own_norm_and_a_few_have_none():
    _, spread = layers()
    spread(batches()[dist.get_rank()]).sum().backward()
    first, second, _ = spread.experts.weight1
    if dist.get_rank() == 0:
        assert get_total_norm([first.grad]) == first.grad.norm()
        with pytest.raises(ebbtide.Error, match="some of this rank's experts"):
            clip_grad_norm_([first, second], 1)


@pytest.mark.parametrize("frozen_router", [False, True])
@ranks.case
def test_ranks_that_drift_apart_are_stopped(frozen_router):
    _, spread = layers(shared_ffn_hidden_size=3)
    spread.router.requires_grad_(not frozen_router)
    model, batch = with_ddp(spread), batches()[dist.get_rank()]
    model(batch).square().sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    local_norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
    torch.optim.SGD(model.parameters(), lr=0.1 / local_norm.item()).step()
    with pytest.raises(ebbtide.Error, match="differ in the weights that they share"):
        model(batch)


@ranks.case
def test_fsdp_may_shard_all_but_the_experts():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, inputs = init_device_mesh("cpu", (2,)), batches()
    whole, spread = layers()
    with pytest.raises(ebbtide.Error, match="ignored_params"):
        fully_shard(copy.deepcopy(spread), mesh=mesh)(inputs[0])
    fully_shard(spread, mesh=mesh, ignored_params=set(spread.experts.parameters()))
    (sum(whole(batch).square().sum() for batch in inputs) / 2).backward()
    if torch.__version__ < "2.9":
        spread.set_force_sum_reduction_for_comms(True)  # its gloo sums when asked for a mean
    spread(inputs[dist.get_rank()]).square().sum().backward()
    for ours, theirs, is_expert in pairs(spread, whole):
        torch.testing.assert_close(ours.grad if is_expert else ours.grad.full_tensor(), theirs.grad)


@ranks.case
def test_a_step_refuses_copies_of_an_expert_under_fsdp():
    from torch.distributed.fsdp import fully_shard

    model = moe.MoELayer(WIDTH, 5, EXPERTS, 2, expert_parallel_group=dist.new_subgroups(1)[0])
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh, ignored_params=set(model.experts.parameters()))
    model(batches()[0]).sum().backward()
    with pytest.raises(ebbtide.Error, match="has 1 ranks, and FSDP 2"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("wrapper", ["FSDP", "DistributedDataParallel"])
@ranks.case
def test_attach_refuses_copies_of_an_expert(wrapper):
    from torch.distributed.fsdp import fully_shard

    alone, _ = dist.new_subgroups(1)
    model = ebbtide.moe.MoELayer(8, 8, 4, 2, expert_parallel_group=alone)
    if wrapper == "FSDP":
        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(model, mesh=mesh, ignored_params=set(model.experts.parameters()))
    else:
        ebbtide.moe.exclude_experts_from_ddp(model)
        model = DistributedDataParallel(model)
    refusal = pytest.raises(ebbtide.Error, match=f"has 1 ranks, and {wrapper} 2")
    with ebbtide.Session("4GiB") as session, refusal:
        session.attach(model)


@ranks.case
def test_what_would_train_wrongly_is_refused():
    rank, (batch, _) = dist.get_rank(), batches()
    _, spread = layers()
    with pytest.raises(ebbtide.Error, match="gradient mode"), torch.set_grad_enabled(rank == 0):
        spread(batch)
    output = checkpoint(spread, batch, use_reentrant=False)
    spread.migrate_experts(None, [1, 1, 1, 0, 0, 0])
    with pytest.raises(ebbtide.Error, match="migrated between this forward and its backward"):
        output.sum().backward()
    with pytest.raises(ebbtide.Error, match="expert_parallel_group of its own"):
        with_ddp(copy.deepcopy(spread), find_unused_parameters=True)(batch)
    with pytest.raises(ebbtide.Error, match="exclude_experts_from_ddp"):
        DistributedDataParallel(spread)(batch)

    alone = [dist.new_group([member]) for member in range(2)]
    copied = moe.MoELayer(WIDTH, 5, EXPERTS, 2, expert_parallel_group=alone[rank])
    moe.exclude_experts_from_ddp(copied)
    with pytest.raises(ebbtide.Error, match="must be the same ranks"):
        DistributedDataParallel(copied)(batch)
    with pytest.raises(TypeError, match="holds this rank"):
        moe.MoELayer(WIDTH, 5, EXPERTS, 2, expert_parallel_group=alone[1 - rank])
    with pytest.raises(ValueError, match="5 experts cannot be shared equally by 2 ranks"):
        moe.MoELayer(WIDTH, 5, 5, 2, expert_parallel_group=dist.group.WORLD)
    state = spread.state_dict()
    state["experts._extra_state"]["rank"] = 1 - rank
    with pytest.raises(ValueError, match=f"experts of rank {1 - rank} of 2, not of rank {rank}"):
        spread.load_state_dict(state)


@ranks.case
def test_new_random_weights_are_those_of_one_layer():
    whole, spread = layers()
    for layer in whole, spread:
        torch.manual_seed(7)
        layer.experts.reset_parameters()
    assert spread.local_experts == [[0, 1, 2], [3, 4, 5]][dist.get_rank()]
    assert all(torch.equal(ours, theirs) for ours, theirs, _ in pairs(spread, whole))


@ranks.case
def test_the_bias_follows_the_counts_of_all_ranks():
    from torch.distributed.fsdp import fully_shard

    whole, spread = layers(score_function="sigmoid", use_expert_bias=True)
    (replica, wrapped, sharded), inputs = (copy.deepcopy(whole) for _ in range(3)), batches()
    whole(torch.cat(inputs))
    whole.update_expert_bias()
    for layer, model, group in (
        (spread, spread, None),
        (replica, replica, dist.group.WORLD),
        (wrapped, DistributedDataParallel(wrapped), None),
        (sharded, fully_shard(sharded, mesh=dist.init_device_mesh("cpu", (2,))), None),
    ):
        model(inputs[dist.get_rank()]).sum().backward()
        layer.update_expert_bias(process_group=group)
        assert torch.equal(layer.expert_bias, whole.expert_bias)

    bias, counts = torch.zeros(3), torch.tensor([[5, 0, 1], [0, 8, 1]][dist.get_rank()])
    moe.update_expert_bias(bias, counts, rate=1, process_group=dist.group.WORLD)
    assert bias.tolist() == [0, -1, 1]
    assert counts[2] == 1


@pytest.mark.parametrize(("role", "mean"), [("pipeline_group", 3), ("data_parallel_group", 1.5)])
@ranks.case
def test_the_tracker_sums_over_stages_and_averages_over_replicas(role, mean):
    rank, logger = dist.get_rank(), mock.Mock()
    tracker = moe.LossTracker(3, noop_layers=[2], **{role: dist.group.WORLD})
    tracker.add("z_loss", torch.tensor(4.0 + 4 * rank), layer=rank)
    if rank == 1:
        tracker.add("rare", torch.tensor(12.0), layer=1)
    means = tracker.report(0, scale=0.5, wandb_writer=logger, per_layer=True)
    assert means == {"z_loss": mean, "rare": mean}
    assert logger.log.call_args.args[0]["moe/z_loss_layer_1"] == mean * 4 / 3


@pytest.mark.parametrize("name", ["megatron", "mindspeed"])
@ranks.case
def test_the_drop_ins_reduce_as_the_originals_do(name, monkeypatch):
    module = {"megatron": megatron, "mindspeed": mindspeed}[name]
    rank, world, totals = dist.get_rank(), dist.group.WORLD, {}
    module.save_to_aux_losses_tracker(
        "sum_loss", torch.tensor(1.0 + rank), 1, 1, reduce_group=world
    )
    module.save_to_aux_losses_tracker("mean_loss", torch.tensor(1.0 + rank), 1, 1, avg_group=world)
    module.track_moe_metrics(1, 0, None, None, totals)
    assert totals == {"sum_loss": 3, "mean_loss": 1.5}

    module.tracker.__init__(0)
    state = mock.Mock(
        get_pipeline_model_parallel_group=lambda: world, get_data_parallel_group=lambda: None
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    if rank == 1:  # the first stage has no experts
        module.save_to_aux_losses_tracker("late_loss", torch.tensor(6.0), 2, 2)
    module.track_moe_metrics(1, 0, None, None, totals)
    module.tracker.__init__(0)
    assert totals["late_loss"] == 3


@pytest.mark.parametrize("is_collected", [False, True])
@ranks.case
def test_megatron_averages_over_its_replicas(is_collected, monkeypatch):
    world, collection = dist.group.WORLD, None
    if is_collected:
        collection = mock.Mock(pp=None, dp_cp_gtp_remat=world)
    else:
        state = mock.Mock(
            get_pipeline_model_parallel_group=lambda: None, get_data_parallel_group=lambda: world
        )
        monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    value = torch.tensor(1.0 + dist.get_rank())
    megatron.save_to_aux_losses_tracker("global", value, 1, 1, world, reduce_group_has_dp=True)
    megatron.save_to_aux_losses_tracker("local", value, 1, 1)
    text = megatron.track_moe_metrics(1, 0, pg_collection=collection)
    megatron.tracker.__init__(0)
    assert text == " global: 3.00 | local: 1.50 |"
