"""With overlap=True an update is put off, and nobody can tell."""

import contextlib
import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import ebbtide
import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from checkpoint_helpers import is_same
from ebbtide._pager import guard
from torch import nn

WIDTH = 96  # the least whose square can be paged

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="no tensor can be guarded")


class Job:
    def __init__(self, session):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.weight, self.x = self.model[0].weight, torch.randn(WIDTH, WIDTH)
        self.optimizer = ebbtide.AdamW(self.model.parameters(), lr=0.1, overlap=True)
        self.session = session
        if session:
            session.attach(self.model, self.optimizer)

    def step(self, *, waits=True):
        """With `waits`, asserts that the first weight's update was put off, or with False made."""
        self.model(self.x).square().sum().backward()
        self.optimizer.clip_grad_norm_(1.0)
        self.optimizer.step()
        if self.session and waits is not None:
            assert guard.is_guarded(self.weight) == waits


def assert_same_with_no_session(program):
    def run(session):
        job = Job(session)
        seen = program(job)
        return copy.deepcopy([seen, job.model.state_dict(), job.optimizer.state_dict()])

    wanted = run(None)
    with ebbtide.Session("100%") as session:
        assert is_same(run(session), wanted)


def on_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


class Heedless(torch.Tensor):
    """Runs functions with every other subclass switched off."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def with_its_class(tensor):
    return type(tensor).__name__, type(tensor) in (torch.Tensor, nn.Parameter), tensor.detach()


USES = {
    "operator": lambda t: t * 2,
    "in a list": lambda t: torch.cat([torch.ones(1, WIDTH), t]),
    "by keyword": lambda t: F.linear(torch.ones(WIDTH), weight=t),
    "list operator": lambda t: torch._foreach_norm([t])[0],
    "print": lambda t: f"{t} {t!r} {t.tolist()[0]}",
    "numpy": lambda t: torch.tensor(t.detach().numpy()),
    "data": lambda t: t.data.clone(),
    "storage": lambda t: t.untyped_storage().tolist()[:64],
    "tensor": lambda t: torch.tensor(t),
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.float64),
    "asarray": lambda t: torch.asarray(t, copy=True, requires_grad=False),
    "new_tensor": lambda t: torch.ones(1).new_tensor(t),
    "set_": lambda t: torch.no_grad()(torch.empty(0).set_)(t),
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "Parameter": lambda t: isinstance(made := nn.Parameter(t), nn.Parameter) and made.data,
    "its own class": lambda t: with_its_class(type(t)(t.data)),
    "deepcopy": lambda t: with_its_class(copy.deepcopy(t)),
    "pickle": lambda t: with_its_class(pickle.loads(pickle.dumps(t))),
    "torch.save": lambda t: with_its_class(saved_and_loaded(t)),
    "safetensors": lambda t: safetensors.torch.save({"t": t}),
    "another subclass": lambda t: torch.ones(WIDTH).as_subclass(Heedless) @ t,
    "another thread": lambda t: on_another_thread(lambda: (t * 2).detach()),
    "inference mode": lambda t: torch.inference_mode()(t.sum)().item(),
    "vmap": lambda t: torch.vmap(lambda row: row @ t)(torch.eye(WIDTH)),
    "write": lambda t: torch.no_grad()(t.mul_)(0.5),
    "zero_": lambda t: torch.no_grad()(t.zero_)(),
    "out": lambda t: torch.no_grad()(torch.mul)(torch.ones(WIDTH, WIDTH), 3, out=t),
}


def detached(value):
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_the_first_use_of_a_weight_its_gradient_or_its_state_sees_the_step(use):
    def program(job):
        seen = []
        for find in (lambda w: w, lambda w: w.grad, lambda w: job.optimizer.state[w]["exp_avg"]):
            job.step(waits=None if seen else True)
            seen.append(copy.deepcopy(detached(USES[use](find(job.weight)))))
            job.optimizer.zero_grad()
        return seen

    assert_same_with_no_session(program)


def test_a_bare_address_is_refused_and_not_stale():
    with ebbtide.Session("100%") as session, ThreadPoolExecutor(1) as thread:
        job, other, done = Job(session), torch.empty(0), threading.Event()
        thread.submit(done.wait, 10)  # a thread that sleeps is in no operator
        job.step()
        done.set()
        other.data = job.weight  # no function of Python's or of the dispatcher's sees this
        with pytest.raises(RuntimeError, match="put off a change"):
            other.sum()
        assert job.weight.sum() == other.sum()


HOLDERS = {
    "array": lambda weight: weight.detach().numpy(),
    "view": lambda weight: weight.detach()[3],
    "storage": lambda weight: weight.untyped_storage(),
    "gradient's view": lambda weight: weight.grad.view(-1),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_with_another_holder_is_updated_inside_step(holder):
    def program(job):
        job.step()
        held = HOLDERS[holder](job.weight)
        job.step(waits=False)
        assert guard.is_guarded(job.model[2].weight) == bool(job.session)
        seen = held.tolist()
        held[:8] = 0
        del held
        job.step()
        return seen

    assert_same_with_no_session(program)


def test_fetched_shared_and_borrowed_weights_are_updated_inside_step():
    def program(job):
        with job.session.fetch(job.weight) if job.session else contextlib.nullcontext():
            job.step(waits=False)
        job.weight.share_memory_()
        job.step(waits=False)
        array = numpy.ones((WIDTH, WIDTH), dtype="float32")
        job.weight.data = torch.from_numpy(array)
        job.step(waits=False)
        return array.tolist()

    assert_same_with_no_session(program)


def test_a_step_leaves_nothing_on_its_thread_and_looks_at_no_element_afterwards():
    with ebbtide.Session("100%") as session:
        job = Job(session)
        keys = torch._C._dispatch_tls_local_include_set().raw_repr()
        job.step()
        assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
        assert torch._C._dispatch_tls_local_include_set().raw_repr() == keys
        job.model.zero_grad(set_to_none=False)
        job.optimizer.zero_grad(set_to_none=False)
        job.model.zero_grad()
        assert sum(p.numel() for p in job.model.parameters() if p.requires_grad)
        assert guard.is_guarded(job.weight)
    assert type(job.weight) is nn.Parameter


def test_operators_that_choose_their_path_keep_it():
    def program(job):
        job.step()
        with torch.no_grad():
            x = job.x[:5, :5]
            return x.expand(5, 5, 5).contiguous() @ x[None], torch.linalg.svdvals(job.weight)

    assert_same_with_no_session(program)


@pytest.mark.parametrize("inference", [False, True])
def test_a_step_and_a_forward_under_inference_mode(inference):
    def program(job):
        for _ in range(2):
            with torch.inference_mode(False):
                loss = job.model(job.x).sum()
            loss.backward()
            with torch.inference_mode(inference):
                job.optimizer.step()
        with torch.inference_mode():
            return job.model(job.x).tolist()

    assert_same_with_no_session(program)


def test_a_step_inside_backward():
    def program(job):
        def update(_):
            job.optimizer.step()
            job.optimizer.zero_grad()

        job.weight.register_post_accumulate_grad_hook(update)
        for _ in range(2):
            job.model(job.x).sum().backward()

    assert_same_with_no_session(program)


@pytest.mark.parametrize("zeroing", ["optimizer", "model"])
def test_gradients_keep_their_identity(zeroing):
    def program(job):
        job.step()
        gradients = [p.grad for p in job.model.parameters()]
        for _ in range(2):
            getattr(job, zeroing).zero_grad(set_to_none=False)
            assert all(p.grad is g for p, g in zip(job.model.parameters(), gradients, strict=True))
            job.model(job.x).sum().backward()
            for gradient in gradients:
                gradient.div_(8)
            job.step()
        return gradients

    assert_same_with_no_session(program)


def test_a_weight_that_was_saved_as_data_is_seen_as_updated():
    def program(job):
        job.model[1].forward = lambda x: x @ job.weight.data
        x = job.x.clone().requires_grad_()
        late = job.model[1:](x).sum()
        job.optimizer.param_groups[0]["params"] = [job.weight]
        job.step(waits=None)
        return torch.autograd.grad(late, x)

    assert_same_with_no_session(program)


def test_a_thread_that_reads_all_the_time_disturbs_nothing():
    def program(job):
        stop = threading.Event()

        def read():
            while not stop.is_set():
                job.weight.sum()

        with ThreadPoolExecutor(1) as thread:
            reading, sums = thread.submit(read), []
            for _ in range(30):
                job.step(waits=None)
                sums.append(on_another_thread(lambda: job.weight.sum().item()))
            stop.set()
            reading.result()
        return sums

    assert_same_with_no_session(program)


@pytest.mark.parametrize("what", ["function", "loop", "unrelated", "helper"])
def test_compiled_code_is_compiled_once_and_overlap_goes_on(what):
    def program(job):
        graphs = []

        def compiled(function):
            def backend(graph, _):
                graphs.append(graph)
                return graph

            return torch.compile(function, backend=backend)

        def loop():
            job.optimizer.step()
            return job.weight.sum()

        torch.compiler.reset()
        work = {"function": lambda: job.model(job.x).tanh(), "loop": loop}.get(what)
        work = compiled(work) if work else lambda: job.x
        if what == "unrelated":
            compiled(lambda x: x.sin())(job.x)
        if what == "helper":
            tanh = compiled(lambda x: x.tanh())

            def forward(x):
                y = tanh(x)
                assert not graphs[1:]
                waited.append(guard.is_guarded(job.model[2].weight))
                return y

            job.model[1].forward = forward
        seen = []
        for _ in range(3):
            job.step()
            seen.append(work().detach())
        return seen, len(graphs)

    waited = []
    assert_same_with_no_session(program)
    assert waited[-2:] == ([True, True] if what == "helper" else [])


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_is_exported_right_after_a_step(strict):
    def program(job):
        job.step()
        return torch.export.export(job.model, (job.x,), strict=strict).module()(job.x).detach()

    assert_same_with_no_session(program)
