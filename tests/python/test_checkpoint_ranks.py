"""Checkpoints of several ranks."""

import contextlib
import json
import resource
import time
from datetime import timedelta
from pathlib import Path

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
from budgets import MIB, tight_session, within_budget
from checkpoint_helpers import Awkward, is_same, snapshot, trained
from ebbtide import _checkpoint
from ebbtide._base.ranks import local
from ebbtide._checkpoint import stream
from ebbtide._checkpoint.folder import MANIFEST
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ROOM_MIB = 24
SOON = timedelta(seconds=0.5)


def stack(seed, width, depth):
    """Its last layer has one row, so the second rank's shard of that is empty."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)), nn.Linear(width, 1))


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
        if torch.__version__ < "2.9":
            module.set_force_sum_reduction_for_comms(True)  # its gloo sums when asked for a mean
    return model


def build(layout, seed, width=5, depth=2, kind=ebbtide.AdamW, wrapped=True):
    """What `save` takes, and what runs."""
    if layout == "stages":
        chunks = list(stack(seed + 10 * dist.get_rank(), width, depth + dist.get_rank()))
        whole = nn.Sequential(*chunks)
        return chunks, kind(whole.parameters()), whole
    model = stack(seed, width, depth)
    if layout == "fsdp":
        shard(model)
    elif layout != "bare" and wrapped:
        model = DistributedDataParallel(model)
    options = {"shard_state": True} if layout == "sharded" else {}
    return model, kind(model.parameters(), **options), model


def take_steps(model, optimizer, steps):
    width = next(model.parameters()).shape[1]
    for step in steps:
        torch.manual_seed(100 * step + dist.get_rank())
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(model, optimizer):
    """For each parameter, itself and its optimizer state."""
    return [
        {key: local(value).detach() for key, value in {"": p, **optimizer.state.get(p, {})}.items()}
        for p in model.parameters()
    ]


def contents(path):
    dist.barrier()
    found = {file.name: file.read_bytes() for file in path.iterdir()}
    dist.barrier()
    return found


def entries(path, part):
    return json.loads((Path(path) / MANIFEST).read_text())["files"][part]


@pytest.mark.parametrize("kind", [ebbtide.AdamW, torch.optim.AdamW], ids=["ours", "stock"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "stages"])
@pytest.mark.parametrize("steps_before_loading", [0, 1])
@ranks.case
def test_training_resumes_exactly(tmp_path, layout, kind, steps_before_loading):
    saved, optimizer, model = build(layout, 0, kind=kind)
    take_steps(model, optimizer, [0, 1])
    ebbtide.save(tmp_path, saved, optimizer)
    take_steps(model, optimizer, [2])

    loaded, other_optimizer, other = build(layout, 1, kind=kind)
    take_steps(other, other_optimizer, range(steps_before_loading))
    ebbtide.load(tmp_path, loaded, other_optimizer)
    take_steps(other, other_optimizer, [2])
    assert is_same(state_of(other, other_optimizer), state_of(model, optimizer))


@pytest.mark.parametrize("layout", ["fsdp", "sharded"])
@ranks.case
def test_training_with_packed_state_resumes_exactly(tmp_path, layout):
    def in_eight_bits(parameters, **options):
        return ebbtide.AdamW(parameters, state_bits=8, **options)

    (_, optimizer, model), (_, other_optimizer, other) = (
        build(layout, seed, 11, kind=in_eight_bits) for seed in (0, 1)
    )
    take_steps(model, optimizer, [0, 1])
    ebbtide.save(tmp_path, model, optimizer)
    ebbtide.load(tmp_path, other, other_optimizer)
    take_steps(model, optimizer, [2])
    take_steps(other, other_optimizer, [2])
    assert is_same(state_of(other, other_optimizer), state_of(model, optimizer))


@pytest.mark.parametrize(
    ("layout", "depth"), [("ddp", 17), ("sharded", 26), ("fsdp", 33), ("stages", 17)]
)
@ranks.case
def test_a_checkpoint_of_twice_the_budget_moves_within_it(disk_folder, layout, depth):
    saved, optimizer, model = build(layout, 0, 512, depth)
    take_steps(model, optimizer, [0])
    ebbtide.save(disk_folder, saved, optimizer)
    wanted = state_of(model, optimizer)
    assert sum(t.nbytes for state in wanted for t in state.values()) >= 2 * ROOM_MIB * MIB

    with tight_session(ROOM_MIB) as session:
        # DDP's buckets cannot move, and those of the deeper model are larger than the room.
        loaded, other_optimizer, other = build(layout, 1, 512, depth, wrapped=layout == "ddp")
        session.attach(other, other_optimizer)
        with within_budget(session):
            ebbtide.load(disk_folder, loaded, other_optimizer)
            ebbtide.save(disk_folder, loaded, other_optimizer)
    assert is_same(state_of(other, other_optimizer), wanted)
    take_steps(other, other_optimizer, [1])
    ebbtide.load(disk_folder, loaded, other_optimizer)
    assert is_same(state_of(other, other_optimizer), wanted)


@ranks.case
def test_replicas_are_written_once_and_what_differs_is_kept(tmp_path):
    def wrapped(seed):
        model = Awkward(seed)
        return nn.ModuleDict({"model": DistributedDataParallel(model)}), model

    outer, model = wrapped(dist.get_rank())  # all but the extra state becomes the first rank's
    model.norm.running_mean.fill_(dist.get_rank())
    ebbtide.save(tmp_path, outer)
    sizes = {tuple(entry["ranks"]): entry["data_bytes"] for entry in entries(tmp_path, "model")}
    assert sizes == {(0, 1): 4 * (28 + 16 + 3 * 4) + 8 + 3, (0,): 4 * (4 + 1), (1,): 4 * (4 + 2)}

    other_outer, other = wrapped(5)
    ebbtide.load(tmp_path, other_outer)
    assert is_same(snapshot(other), snapshot(model))

    alone = nn.ModuleDict({"model": Awkward(5)})
    ebbtide.load(tmp_path, alone, collective=False)
    assert is_same(snapshot(alone.model), snapshot(Awkward(0)))


@pytest.mark.parametrize("layout", ["ddp", "sharded", "fsdp"])
@ranks.case
def test_a_checkpoint_goes_to_one_process_and_back(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(stream, "SLICE_BYTES", 12)  # less than a row
    model, optimizer, _ = build(layout, 0)
    take_steps(model, optimizer, [0])
    ebbtide.save(tmp_path / "both", model, optimizer)
    reference, reference_optimizer, _ = build("ddp", 0)
    take_steps(reference, reference_optimizer, [0])

    bare, bare_optimizer, _ = build("bare", 1)
    ebbtide.load(tmp_path / "both", bare, bare_optimizer, collective=False)
    assert is_same(state_of(bare, bare_optimizer), state_of(reference, reference_optimizer))

    if dist.get_rank() == 0:
        ebbtide.save(tmp_path / "one", bare, bare_optimizer, collective=False)
    other, other_optimizer, _ = build(layout, 2)
    ebbtide.load(tmp_path / "one", other, other_optimizer)
    assert is_same(state_of(other, other_optimizer), state_of(model, optimizer))


@ranks.case
def test_shards_of_any_dimension_are_cut_and_joined(tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    monkeypatch.setattr(stream, "SLICE_BYTES", 40)
    mesh, wanted = init_device_mesh("cpu", (2,)), torch.arange(72.0).view(3, 4, 6)
    source = nn.ParameterList([wanted])
    ebbtide.save(tmp_path, source)
    for placement in Replicate(), Shard(0), Shard(1), Shard(2):
        model = nn.ParameterList([distribute_tensor(-wanted, mesh, [placement])])
        ebbtide.load(tmp_path, model)
        assert torch.equal(model[0].full_tensor(), wanted)
        ebbtide.save(tmp_path / "shards", model)
        joined = nn.ParameterList([-wanted])
        ebbtide.load(tmp_path / "shards", joined, collective=False)
        assert torch.equal(joined[0], wanted)
    with pytest.raises(ValueError, match="sharded in another way"):
        ebbtide.load(tmp_path / "shards", source)
    with pytest.raises(TypeError, match="Partial"):
        ebbtide.save(tmp_path, nn.ParameterList([DTensor.from_local(wanted, mesh, [Partial()])]))


@ranks.case
def test_sharded_state_is_never_half_loaded(tmp_path):
    model, optimizer, _ = build("sharded", 0)
    take_steps(model, optimizer, [0])
    ebbtide.save(tmp_path, model, optimizer)
    other, other_optimizer, _ = build("ddp", 1)
    ebbtide.load(tmp_path, other, other_optimizer)
    for owners in (model, optimizer), (other, other_optimizer):
        take_steps(*owners, [1])
    assert is_same(snapshot(other), snapshot(model))

    own = tmp_path / str(dist.get_rank())
    ebbtide.save(own, model, optimizer, collective=False)
    ebbtide.load(own, model, optimizer, collective=False)
    with pytest.raises(ValueError, match="only some ranks' share"):
        ebbtide.load(own, other, other_optimizer, collective=False)


@ranks.case
def test_stages_need_as_many_ranks(tmp_path):
    model = stack(dist.get_rank(), 5, 2)
    ebbtide.save(tmp_path, model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"its 2 ranks each hold a '0\.weight' of their own"):
        ebbtide.load(tmp_path, model, collective=False)
    assert is_same(snapshot(model), before)


@ranks.case
def test_pipeline_stages_stand_for_their_modules(tmp_path):
    from torch.distributed.pipelining import PipelineStage

    indices = dist.get_rank(), dist.get_rank() + 2
    stages = [PipelineStage(stack(i, 5, 1), i, 4, torch.device("cpu")) for i in indices]
    ebbtide.save(tmp_path, stages)
    chunks = [stack(9, 5, 1) for _ in stages]
    ebbtide.load(tmp_path, chunks)
    assert is_same(snapshot(*chunks), snapshot(*(stage.submod for stage in stages)))


@ranks.case
def test_a_stage_may_have_nothing(tmp_path):
    def stage(seed):
        return trained(seed) if dist.get_rank() else (nn.Identity(),)

    owners, others = stage(0), stage(1)
    ebbtide.save(tmp_path, *owners)
    ebbtide.load(tmp_path, *others)
    assert is_same(snapshot(*others), snapshot(*owners))


@ranks.case
def test_a_group_saves_without_the_other_ranks(tmp_path):
    groups = [dist.new_group([rank]) for rank in range(2)]
    rank = dist.get_rank()
    ebbtide.save(tmp_path / str(rank), Awkward(rank), process_group=groups[rank])
    assert "ranks" not in entries(tmp_path / str(rank), "model")
    with pytest.raises(ValueError, match="holds this rank"):
        ebbtide.save(tmp_path, Awkward(0), process_group=groups[1 - rank])


@contextlib.contextmanager
def small_disk(_model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield ebbtide.StorageError, "no space for"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def odd_state(model):
    model.notes = object()
    yield TypeError, "cannot hold '_extra_state'"


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("fault", [small_disk, odd_state])
@ranks.case
def test_a_save_that_fails_on_one_rank_fails_on_all(tmp_path, fault, culprit):
    ebbtide.save(tmp_path, *trained(dist.get_rank()))
    before = contents(tmp_path)
    owners = trained(2 + dist.get_rank())
    with fault(Awkward(0)) as (error, words):
        pass
    is_culprit = dist.get_rank() == culprit
    with (
        fault(owners[0]) if is_culprit else contextlib.nullcontext(),
        pytest.raises(error, match=words if is_culprit else f"rank {culprit} could not.*{words}"),
    ):
        ebbtide.save(tmp_path, *owners)
    assert contents(tmp_path) == before
    ebbtide.save(tmp_path, Awkward(0))
    assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("part", ["model", "optimizer"])
@ranks.case
def test_one_ranks_damaged_file_is_refused_by_all(tmp_path, part):
    ebbtide.save(tmp_path, *trained(dist.get_rank()))
    if dist.get_rank() == 1:
        (name,) = (entry["name"] for entry in entries(tmp_path, part) if entry["ranks"] == [1])
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-4] + b"oops")
    owners = trained(3)
    before = snapshot(*owners)
    with pytest.raises(ebbtide.StorageError, match="does not match the checksum"):
        ebbtide.load(tmp_path, *owners)
    assert is_same(snapshot(*owners), before)


@ranks.case
def test_one_ranks_other_model_is_refused_by_all(tmp_path):
    ebbtide.save(tmp_path, nn.Linear(2, 2))
    model = nn.Linear(2, 2 + dist.get_rank())
    before = snapshot(model)
    with pytest.raises(ValueError, match="does not fit the model"):
        ebbtide.load(tmp_path, model)
    assert is_same(snapshot(model), before)


@pytest.mark.parametrize("caller", [0, 1])
@ranks.case
def test_a_forgotten_rank_is_named_and_the_next_save_works(tmp_path, caller):
    if dist.get_rank() == caller:
        with pytest.raises(ebbtide.Error, match=f"rank {1 - caller} has not called ebbtide.save"):
            ebbtide.save(tmp_path, Awkward(0), timeout=SOON / 5)
    assert not contents(tmp_path)
    ebbtide.save(tmp_path, Awkward(0))
    assert len(contents(tmp_path)) == 2


@ranks.case
def test_a_slow_rank_is_waited_for(tmp_path, monkeypatch):
    write = _checkpoint._write
    if dist.get_rank() == 1:
        monkeypatch.setattr(_checkpoint, "_write", lambda *a: time.sleep(2.5) or write(*a))
    model = Awkward(dist.get_rank())
    dist.barrier()
    ebbtide.save(tmp_path, model, timeout=4 * SOON)
    assert {1} in [set(entry["ranks"]) for entry in entries(tmp_path, "model")]


@ranks.case
def test_ranks_that_make_different_calls_are_told(tmp_path):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"calls save\(.*0'\) and another save\(.*1'\)"):
        ebbtide.save(tmp_path / str(rank), Awkward(0))
    with pytest.raises(ValueError, match=r"calls save.* and another load"):
        (ebbtide.save, ebbtide.load)[rank](tmp_path, Awkward(0))
    assert not contents(tmp_path)


def test_a_stored_checkpoint_of_two_ranks_loads():
    """Every later release must read these files as they are. FSDP2 wrote them."""
    model = nn.Linear(2, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    ebbtide.load(Path(__file__).parent / "data" / "checkpoint-v1-ranks", model, optimizer)
    assert model.weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert optimizer.state[model.bias]["exp_avg"].tolist() == [1, 2, 3]
    assert optimizer.state[model.bias]["step"] == 1


def test_a_killed_rank_leaves_the_checkpoint_and_the_survivor_raises(tmp_path):
    status, output = ranks.launch(
        """
        import os, signal, sys
        from datetime import timedelta
        import ebbtide, torch
        from ebbtide._checkpoint.stream import Stream

        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun would end the survivor first
        torch.distributed.init_process_group("gloo")
        model = torch.nn.ParameterList([torch.ones(3)])
        ebbtide.save(sys.argv[1], model)
        model[0].data += 1 + torch.distributed.get_rank()
        if torch.distributed.get_rank() == 1:
            Stream.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        ebbtide.save(sys.argv[1], model, timeout=timedelta(seconds=2))
        """,
        tmp_path,
    )
    assert status != 0
    assert "Error: rank 1 has been silent for 2 s of the save" in output
    model = nn.ParameterList([torch.zeros(3)])
    ebbtide.load(tmp_path, model)
    assert model[0].tolist() == [1, 1, 1]
    assert len(list(tmp_path.iterdir())) == 2
