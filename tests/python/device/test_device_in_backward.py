"""The programs of test_in_backward.py, on a device."""

import contextlib

import ebbtide
import pytest
from checkpoint_helpers import is_same
from fault_helpers import EVERYTHING
from gpu_training import open_session
from test_in_backward import (
    PROGRAMS,
    STOPPED_GRADIENTS,
    Job,
    assert_gradients_die_at_once,
    chain,
    outcome,
)

BUDGET_BYTES = 128 << 20
ON_DEVICE = {"device": "cuda", "policy": EVERYTHING}


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_gives_the_bits_of_the_plain_loop(program):
    wanted = outcome(program, **ON_DEVICE)
    assert is_same(outcome(program, in_backward=True, **ON_DEVICE), wanted)
    with open_session(BUDGET_BYTES) as session:
        assert is_same(outcome(program, session, in_backward=True, **ON_DEVICE), wanted)


@pytest.mark.parametrize("in_session", [False, True])
def test_each_gradient_is_gone_before_the_next_is_made(in_session):
    with open_session(BUDGET_BYTES) if in_session else contextlib.nullcontext() as session:
        assert_gradients_die_at_once(Job(chain, session, in_backward=True, **ON_DEVICE))


@pytest.mark.parametrize("use", STOPPED_GRADIENTS)
def test_backward_never_reads_an_updated_weight(use):
    plain = Job(STOPPED_GRADIENTS[use], **ON_DEVICE)
    plain.step()
    with open_session(BUDGET_BYTES) as session:
        job = Job(STOPPED_GRADIENTS[use], session, in_backward=True, **ON_DEVICE)
        try:
            job.step()
        except RuntimeError:
            with pytest.raises(ebbtide.Error, match="only some of the weights"):
                job.optimizer.step()
        else:
            assert is_same(job.state(), plain.state())
