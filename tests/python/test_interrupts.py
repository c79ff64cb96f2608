"""Ctrl-C, and other signal handlers, at every place in Ebbtide where Python would run them."""

import contextlib
import mmap
import signal
import sys
from pathlib import Path

import ebbtide
import numpy
import pytest
import torch
from checkpoint_helpers import is_same
from ebbtide import _native
from fault_helpers import EVERYTHING, Job

PACKAGE = str(Path(ebbtide.__file__).parent)

# Python itself drops an exception that is raised while a generator is being discarded.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupt():
    raise KeyboardInterrupt


@contextlib.contextmanager
def watching(notice):
    """Handlers run as a function is entered, and after a call into C."""

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            notice((frame.f_code, frame.f_lasti))

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def moments_of(work):
    """Each place that `work` passes, and which of its visits there: the middle one."""
    visits = {}
    with watching(lambda place: visits.update({place: visits.get(place, 0) + 1})):
        work()
    return [(place, (count + 1) // 2) for place, count in visits.items()]


def run_with_signal(work, moment, handler=interrupt):
    """Whether the handler ran."""
    place, remaining = moment

    def notice(reached):
        nonlocal remaining
        if reached == place:
            remaining -= 1
            if remaining == 0:
                handler()

    with contextlib.suppress(KeyboardInterrupt), watching(notice):
        work()
    return remaining <= 0


def assert_nothing_left_behind():
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "mode", ["no session", pytest.param("session", marks=pytest.mark.thorough), "overlap"]
)
def test_an_interrupted_step_is_whole_or_not_taken(mode):
    with contextlib.nullcontext() if mode == "no session" else ebbtide.Session("100%") as session:
        job = Job(session, policy=EVERYTHING, overlap=mode == "overlap").train([0])
        moments = moments_of(lambda: job.train([1]))
        hits = 0
        for moment in moments:
            step = job.steps_taken() + 1
            job.train([step - 1])  # with overlap, its update is pending during the next
            hits += run_with_signal(lambda step=step: job.train([step]), moment)
        job.train([job.steps_taken()])
    assert hits > 0.9 * len(moments) > 50
    assert_nothing_left_behind()
    assert is_same(job.state(), Job().train(range(job.steps_taken())).state())


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
@pytest.mark.parametrize("budgeted", [False, True])
def test_a_handler_that_saves_during_a_step_saves_a_whole_one(budgeted, first, tmp_path):
    plain = Job().train([0, 1])
    with ebbtide.Session("100%") if budgeted else contextlib.nullcontext() as session:
        job = Job(session, policy=EVERYTHING).train([0])
        job.differentiate(1)
        for step, moment in enumerate(moments_of(job.optimizer.step)[first::3], start=2):
            either = [plain.state(), plain.train([step]).state()]
            job.differentiate(step)
            if run_with_signal(job.optimizer.step, moment, lambda: job.save(tmp_path)):
                saved = Job().load(tmp_path).state()
                assert any(is_same(saved, state) for state in either), moment
    assert is_same(job.state(), plain.state())


def test_an_interrupted_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    old = Job().train([0])
    with ebbtide.Session("100%") as session:
        job = Job(session, policy=EVERYTHING).train([0, 1])
        either, outcomes = [old.state(), job.state()], []
        for moment in moments_of(lambda: job.save(tmp_path))[::3]:
            if not outcomes or outcomes[-1] == 1:
                old.save(tmp_path)
            run_with_signal(lambda: job.save(tmp_path), moment)
            saved = Job().load(tmp_path).state()
            outcomes.append([is_same(saved, state) for state in either].index(True))
        job.train([2])
    assert set(outcomes) == {0, 1}
    assert is_same(job.state(), Job().train(range(3)).state())


def test_an_interrupted_load_is_whole_or_not_begun_or_refused(tmp_path):
    saved = Job().train([0])
    saved.save(tmp_path)
    either, refusals = [saved.state(), saved.train([1]).state()], 0
    with ebbtide.Session("100%") as session:
        job = Job(session, policy=EVERYTHING).train([0])
        for moment in moments_of(lambda: job.load(tmp_path))[::3]:
            job.load(tmp_path).train([1])
            job.optimizer.zero_grad()
            run_with_signal(lambda: job.load(tmp_path), moment)
            if job.is_refused("only partly loaded"):
                refusals += 1
            else:
                assert any(is_same(job.state(), state) for state in either), moment
    assert refusals > 5


def test_handlers_run_inside_a_long_call_and_one_that_raises_ends_it():
    def handler(*_):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    calls = []
    zeros = mmap.mmap(-1, 128 << 30, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = numpy.frombuffer(zeros, dtype="uint8").ctypes.data
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            _native.sum_squares((address, 0, len(zeros)), 0)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_interrupted_building_and_closing_can_be_repeated():
    def build():
        return Job(session, policy=EVERYTHING, overlap=True)

    wanted = Job().train([0, 1]).state()
    session = ebbtide.Session("100%")
    for moment in moments_of(build):
        run_with_signal(build, moment)
    job = build().train([0])
    for moment in moments_of(session.close):
        session = ebbtide.Session("100%")
        job = build().train([0])
        run_with_signal(session.close, moment)
        assert is_same(job.train([1]).state(), wanted), moment
        session.close()
        assert_nothing_left_behind()
