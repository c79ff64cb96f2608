"""DDP and FSDP2 on two ranks."""

import contextlib
import functools
import os

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
from budgets import MIB, swap_descriptors, tight_session, within_budget
from ebbtide._hooks import communication
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training import Block, LanguageModel, Run, assert_same_tensors, tokens, train


def make_model(**options):
    """22 MiB of weights, so 110 MiB with their gradients, buckets and state."""
    torch.manual_seed(0)
    model = LanguageModel(width=256, depth=8, **options)
    torch.manual_seed(1 + dist.get_rank())  # each rank has its own data
    return model


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def run(wrap, session=None, *, rows=2, accumulating=None, set_to_none=True, **options):
    with session or contextlib.nullcontext():
        model = wrap(make_model())
        optimizer = ebbtide.AdamW(model.parameters(), **options)
        if session:
            session.attach(model, optimizer)
        seen = []
        with within_budget(session) if session else contextlib.nullcontext():
            for _ in range(3):
                if accumulating:
                    with accumulating(model):
                        model(tokens(rows, 16)).backward()
                loss = model(tokens(rows, 16))
                loss.backward()
                seen += [loss.item(), optimizer.clip_grad_norm_(0.1).item()]
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            optimizer.wait()
    weights = {name: local(weight) for name, weight in model.state_dict().items()}
    return Run(seen, weights, session and session.report())


def assert_same(paged, resident):
    assert paged.losses == resident.losses
    assert_same_tensors(paged.weights, resident.weights)
    assert paged.report.stray_overshoots == 0
    assert paged.report.optimizer_state.read_bytes > 20 * MIB


@pytest.mark.parametrize(
    ("as_view", "options"),
    [
        (False, {}),
        (False, {"overlap": True, "set_to_none": False}),
        (True, {"overlap": True}),
        (True, {"set_to_none": False}),
    ],
)
@ranks.case
def test_ddp_with_accumulation(as_view, options):
    wrap = functools.partial(DistributedDataParallel, gradient_as_bucket_view=as_view)
    options |= {"accumulating": DistributedDataParallel.no_sync}
    resident = run(wrap, **options)
    paged = run(wrap, tight_session(44), **options)
    assert_same(paged, resident)
    assert paged.report.parameters.read_bytes > 20 * MIB


@pytest.mark.thorough
@pytest.mark.parametrize("compiled_first", [False, True])
@ranks.case
def test_ddp_and_a_model_that_is_compiled_as_a_whole(compiled_first):
    def wrap(model):
        compile_model = functools.partial(torch.compile, backend="aot_eager")
        if compiled_first:
            return DistributedDataParallel(compile_model(model), bucket_cap_mb=8)
        return compile_model(DistributedDataParallel(model, bucket_cap_mb=8))

    resident = run(wrap)
    run(wrap, tight_session(1024), overlap=True)  # the compiler needs room
    paged = run(wrap, tight_session(44), overlap=True)
    assert_same(paged, resident)
    assert paged.report.parameters.read_bytes > 20 * MIB


@ranks.case
def test_wrapping_keeps_the_budget_while_the_broadcast_lingers(monkeypatch):
    DistributedDataParallel(make_model())
    monkeypatch.setattr(communication, "_POLL_SECONDS", 0.5)
    with tight_session(52) as session:
        model = make_model().to("cpu:0")  # which copies the weights
        with within_budget(session):
            DistributedDataParallel(model)


def checkpointed(model):
    for layer in model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return model


@ranks.case
def test_ddp_with_unused_weights_and_checkpointing():
    def wrap(model):
        model.unused = torch.nn.Linear(256, 256)
        return DistributedDataParallel(checkpointed(model), find_unused_parameters=True)

    resident = run(wrap)
    assert_same(run(wrap, tight_session(44)), resident)


@ranks.case
def test_sharded_state_gives_the_same_bits_with_half_the_state():
    whole = run(DistributedDataParallel)
    assert_same_tensors(run(DistributedDataParallel, shard_state=True).weights, whole.weights)
    paged = run(DistributedDataParallel, tight_session(40), shard_state=True)
    assert_same(paged, whole)
    state_bytes = 2 * sum(weight.nbytes for weight in whole.weights.values())
    assert paged.report.optimizer_state.total_bytes == pytest.approx(state_bytes / 2, rel=0.05)


@ranks.case
def test_sharded_state_takes_a_whole_state_or_its_own_and_refuses_the_rest():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    model(torch.ones(4)).sum().backward()
    whole = ebbtide.AdamW(model.parameters())
    whole.step()
    sharded = ebbtide.AdamW(model.parameters(), shard_state=dist.group.WORLD)
    sharded.load_state_dict(whole.state_dict())
    shards = [None, None]
    dist.all_gather_object(shards, sharded.state_dict())
    assert [sorted(shard["state"]) for shard in shards] == [[0, 2], [1, 3]]
    sharded.load_state_dict(shards[dist.get_rank()])
    with pytest.raises(ValueError, match="another rank's shard"):
        sharded.load_state_dict(shards[1 - dist.get_rank()])
    with pytest.raises(ValueError, match="cannot be combined with overlap"):
        ebbtide.AdamW(model.parameters(), shard_state=True, overlap=True)


def test_a_gradient_that_is_a_view_of_a_buffer_never_moves():
    train(steps=1)
    with tight_session(24) as session:
        model = LanguageModel(width=256, depth=4)
        sizes = [weight.numel() for weight in model.parameters()]
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        loss = model(tokens(2, 16))
        bucket = torch.zeros(sum(sizes))
        for weight, part in zip(model.parameters(), bucket.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        loss.backward()
        optimizer.step()
    assert session.report().gradients.total_bytes == 0
    assert session.report().optimizer_state.written_bytes > 0


def test_sharded_state_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ebbtide.AdamW(torch.nn.Linear(1, 1).parameters(), shard_state=True)


def fully_sharded(model, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.thorough), {"overlap": True, "set_to_none": False}],
)
@ranks.case
def test_fsdp2(options):
    # A rank has 44 MiB of weights, gradients and state, and 100 MiB of activations.
    resident = run(fully_sharded, rows=64, **options)
    paged = run(fully_sharded, tight_session(52), rows=64, **options)
    assert_same(paged, resident)
    assert paged.report.activations.read_bytes > 200 * MIB
    assert paged.report.parameters.written_bytes == 0


@ranks.case
def test_fsdp2_in_mixed_precision_with_checkpointing():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def wrap(model):
        return fully_sharded(checkpointed(model), mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    resident = run(wrap, rows=1)
    assert_same(run(wrap, tight_session(36), rows=1), resident)


@ranks.case
def test_fsdp2_clips_and_updates_as_pytorch_does():
    ours, theirs = fully_sharded(make_model()), fully_sharded(make_model())
    batch = tokens(2, 16)
    for model in (ours, theirs):
        model(batch).backward()
    optimizer, stock = ebbtide.AdamW(ours.parameters()), torch.optim.AdamW(theirs.parameters())
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).full_tensor()
    torch.testing.assert_close(optimizer.clip_grad_norm_(0.1), norm)
    optimizer.step()
    stock.step()
    for got, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor(), wanted.full_tensor())
        moments = optimizer.state[got]["exp_avg"], stock.state[wanted]["exp_avg"]
        torch.testing.assert_close(*(moment.full_tensor() for moment in moments))
    optimizer.load_state_dict(stock.state_dict())
    optimizer.step()


@ranks.case
def test_the_first_fsdp_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(Block(8), device_id=torch.device("cpu"))
    with tight_session(64) as session, pytest.raises(ebbtide.Error, match="fully_shard"):
        session.attach(model)


@ranks.case
def test_ranks_share_a_folder_the_cores_and_a_percentage(disk_folder, monkeypatch):
    with ebbtide.Session("80%", path=disk_folder) as session:
        share_bytes = session.report().budget_bytes
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    with ebbtide.Session("80%", path=disk_folder) as session:
        assert share_bytes == pytest.approx(session.report().budget_bytes / 2, abs=MIB)

    with tight_session(8, path=disk_folder, io_engine="threads") as session:
        thread_count = len(os.listdir("/proc/self/task"))  # noqa: PTH208
        weight = torch.nn.Parameter(torch.full((8 * MIB,), float(dist.get_rank())))
        optimizer = ebbtide.AdamW([weight], lr=0)
        session.attach(torch.nn.ParameterList([weight]), optimizer)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        dist.barrier()
        assert swap_descriptors(disk_folder)
        assert (weight == dist.get_rank()).all()
        # The kernels took the one thread that this rank was given, and started none.
        assert len(os.listdir("/proc/self/task")) == thread_count  # noqa: PTH208


def test_an_error_on_one_rank_ends_the_job():
    status, output = ranks.launch(
        """
        import ebbtide, torch
        from training import LanguageModel, tokens, train

        torch.distributed.init_process_group("gloo")
        with ebbtide.Session("2GiB" if torch.distributed.get_rank() == 0 else "128MiB") as session:
            model = torch.nn.parallel.DistributedDataParallel(LanguageModel(depth=2))
            optimizer = ebbtide.AdamW(model.parameters(), shard_state=True)
            session.attach(model, optimizer)
            while True:
                model(tokens(2, 8)).backward()
                optimizer.step()
        """
    )
    assert status != 0
    assert "BudgetError" in output
