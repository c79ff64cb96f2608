"""The user's own collectives on paged tensors, on two ranks."""

import time

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from budgets import is_evicted, tight_session
from torch import nn

WIDTH = 1024


def layers():
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(12))


def differentiate(model):
    sum(layer(torch.ones(1, WIDTH)).sum() for layer in model).backward()


@ranks.case
def test_gradients_are_reduced_from_their_hooks_within_the_budget():
    differentiate(layers())
    with tight_session(40) as session:
        model, works = layers(), []
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(
                lambda weight: works.append(dist.all_reduce(weight.grad, async_op=True))
            )
        session.attach(model)
        for step in range(4):
            time.sleep(0.3 if step == 1 and dist.get_rank() else 0)  # the other must not run ahead
            differentiate(model)
            while works:
                works.pop().wait()
            assert all(weight.grad.eq(2).all() for weight in model.parameters())
            model.zero_grad()
        assert session.report().gradients.written_bytes > 0


def broadcast(tensor):
    return dist.broadcast(tensor, src=1, async_op=True).wait


def receive(tensor):
    return (dist.isend(tensor, 0) if dist.get_rank() else dist.irecv(tensor, 1)).wait


def reduce_functionally(tensor):
    functional_ops = torch.ops._c10d_functional
    result = functional_ops.all_reduce_(tensor, "max", dist.group.WORLD.group_name)
    return lambda: functional.wait_tensor(result)


@pytest.mark.parametrize("start", ["broadcast", "receive", "reduce_functionally"])
@ranks.case
def test_an_argument_stays_in_memory_until_its_operation_has_completed(start):
    differentiate(layers())
    aside = dist.new_group()
    with tight_session(24) as session, torch.no_grad():
        model = layers()
        session.attach(model, ebbtide.AdamW(model.parameters()))
        weight = model[0].weight.data.fill_(dist.get_rank())

        def stays_through_a_pass():
            for layer in model[1:]:
                layer(torch.ones(1, WIDTH))
            return not is_evicted(weight)

        wait = globals()[start](weight) if dist.get_rank() == 0 else None
        stayed = stays_through_a_pass()
        dist.barrier(aside)
        (wait or globals()[start](weight))()
        assert stayed == (dist.get_rank() == 0)
        assert weight.eq(1).all()
        assert not all(stays_through_a_pass() for _ in range(20))
    dist.destroy_process_group(aside)
