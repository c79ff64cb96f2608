"""torch.distributed.pipelining on two ranks."""

import contextlib
import math

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from budgets import MIB, tight_session, within_budget
from ebbtide._base.layers import Swap
from ebbtide._pager import paging
from torch import nn
from training import Block, Run, assert_same_tensors

WIDTH, LAYERS_PER_CHUNK, MICRO_BATCHES, STEPS = 192, 4, 4, 4


class Chunk(nn.Module):
    def __init__(self, index, noop_layers):
        super().__init__()
        torch.manual_seed(index)
        self.indices = range(index * LAYERS_PER_CHUNK, (index + 1) * LAYERS_PER_CHUNK)
        self.layers = nn.ModuleList(
            nn.Identity() if i in noop_layers else Block(WIDTH) for i in self.indices
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def make_stages(chunk_count, noop_layers=()):
    from torch.distributed.pipelining import PipelineStage

    indices = range(dist.get_rank(), 2 * chunk_count, 2)
    cpu = torch.device("cpu")
    return [PipelineStage(Chunk(i, noop_layers), i, 2 * chunk_count, cpu) for i in indices]


def run(chunk_count, session=None, policy=None, **options):
    """Also returns the report after each step."""
    from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

    with session or contextlib.nullcontext():
        stages = make_stages(chunk_count, policy.noop_layers if policy else ())
        whole = nn.ModuleList(stage.submod for stage in stages)
        optimizer = ebbtide.AdamW(whole.parameters(), **options)
        if chunk_count == 1:
            schedule = Schedule1F1B(stages[0], MICRO_BATCHES, F.mse_loss)
        else:
            schedule = ScheduleInterleaved1F1B(stages, MICRO_BATCHES, F.mse_loss)
        if session:
            session.attach(stages, optimizer, policy=policy)
        batch = torch.randn(MICRO_BATCHES * 8, 32, WIDTH)
        seen, reports = [], []
        with within_budget(session) if session else contextlib.nullcontext():
            for _ in range(STEPS):
                losses = []
                if dist.get_rank() == 0:
                    schedule.step(batch)
                else:
                    schedule.step(target=batch, losses=losses)
                norm = optimizer.clip_grad_norm_(0.1, process_group=dist.group.WORLD)
                seen += [loss.item() for loss in losses] + [norm.item()]
                optimizer.step()
                optimizer.zero_grad()
                reports.append(session and session.report())
            optimizer.wait()
    return Run(seen, whole.state_dict(), session and session.report()), reports


def assert_same_with_no_misses(chunk_count, rooms_mib, policy=None, **options):
    resident, _ = run(chunk_count, policy=policy, **options)
    session = tight_session(rooms_mib[dist.get_rank()])
    paged, reports = run(chunk_count, session, policy, **options)
    assert paged.losses == resident.losses
    assert_same_tensors(paged.weights, resident.weights)
    missed = torch.tensor([report.missed_bytes for report in reports]).diff()
    recomputed = torch.tensor([0, *(report.recomputed_bytes for report in reports)]).diff()
    # A step that recomputes more than the last follows a plan that could not foresee that.
    is_foreseen = recomputed.diff() <= 0
    assert is_foreseen.any()
    assert not missed[is_foreseen].any()
    assert paged.report.stray_overshoots == 0
    return paged.report


@pytest.mark.parametrize(("chunk_count", "rooms_mib"), [(1, (20, 16)), (2, (40, 32))])
@ranks.case
def test_the_plan_follows_the_schedule(chunk_count, rooms_mib):
    report = assert_same_with_no_misses(chunk_count, rooms_mib)
    assert report.read_bytes > STEPS * rooms_mib[dist.get_rank()] * MIB


@pytest.mark.parametrize("chunk_count", [1, pytest.param(2, marks=pytest.mark.thorough)])
@ranks.case
def test_each_stage_has_its_own_offload_and_placeholders(chunk_count):
    policy = ebbtide.Policy(
        swap_layers="all", noop_layers=[0, 7], optimizer_offload=["all", "6MiB"], stages=2
    )
    report = assert_same_with_no_misses(chunk_count, (20 * chunk_count, 32), policy)
    state = report.optimizer_state
    wanted_bytes = [state.total_bytes, 6 * MIB][dist.get_rank()]
    assert state.read_bytes / (STEPS - 1) == pytest.approx(wanted_bytes, abs=MIB)
    assert report.activations.written_bytes > 0.8 * report.activations.total_bytes


@ranks.case
def test_priorities_follow_the_stage_and_its_chunks():
    stages = make_stages(2, noop_layers=[4])
    with tight_session(256) as session:
        session.attach(stages, policy=ebbtide.Policy(swap_layers=3, noop_layers=[4]))
        rules = paging.pager.rules
        swapped = [
            index
            for stage in stages
            for index, layer in zip(stage.submod.indices, stage.submod.layers, strict=True)
            if layer in rules and rules[layer].swap is Swap.ALWAYS
        ]
        assert swapped == [[0, 1, 8], [5, 12]][dist.get_rank()]
        with pytest.raises(ValueError, match="stages=4, but the pipeline has 2"):
            session.attach(stages, policy=ebbtide.Policy(stages=4))
    assert "scale_grads" not in vars(stages[0])


@ranks.case
def test_the_norm_covers_all_stages():
    weight = nn.Parameter(torch.zeros(4))
    weight.grad = torch.full((4,), 1.0 + dist.get_rank())
    norm = ebbtide.AdamW([weight]).clip_grad_norm_(1.0, process_group=dist.group.WORLD)
    assert norm.item() == pytest.approx(math.sqrt(4 * 1 + 4 * 4))
