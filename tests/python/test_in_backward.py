"""With in_backward=True, each loop either gives the bits of the plain one or raises."""

import contextlib
import copy
import pickle
import signal
import weakref
from collections import OrderedDict

import ebbtide
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checkpoint_helpers import is_same, snapshot
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from training import assert_same_as_resident, heavy_model, light_pass

WIDTH = 96  # the least whose square can be paged


class Model(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.compute = compute

    def forward(self, x):
        return self.compute(x, *self.layers).float().square().mean()


def chain(x, a, b, c):
    return c(b(a(x).tanh()).tanh())


class Job:
    def __init__(self, compute=chain, session=None, *, device="cpu", policy=None, **options):
        torch.manual_seed(0)
        self.model = Model(compute).to(device)
        self.x = torch.randn(8, WIDTH).to(device).requires_grad_()
        self.optimizer = ebbtide.AdamW(self.model.parameters(), lr=0.1, **options)
        if session:
            session.attach(self.model, self.optimizer, policy=policy)

    def loss(self):
        return self.model(self.x)

    def step(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        states = [self.model.state_dict(), self.optimizer.state_dict()["state"]]
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), states)


def after_steps(count, compute=chain):
    job = Job(compute)
    for _ in range(count):
        job.step()
    return job.state()


def again(function, x, **options):
    return checkpoint(function, x, **{"use_reentrant": False} | options)


def reentrant(function, x):
    return again(function, x, use_reentrant=True)


def with_autocast(x, *layers):
    with torch.autocast(x.device.type, torch.bfloat16):
        return chain(x, *layers)


def adding_last(layer):
    return lambda x: x.tanh() @ layer.weight + layer.bias


def with_no_early_stop(x, a, b, c):
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        return again(adding_last(b), again(adding_last(a), x))


MODELS = {
    "chain": chain,
    "tied": lambda x, a, b, c: F.linear(b(a(x).tanh()), a.weight.t()),
    "autocast": with_autocast,
    "checkpoint": lambda x, a, b, c: again(a, again(b, again(a, x))),
    "a checkpoint that ends in a sum": with_no_early_stop,
    "reentrant": lambda x, a, b, c: c(reentrant(b, reentrant(a, x))),
    "reentrant alone": lambda x, a, b, c: reentrant(a, reentrant(a, x)),
    "reentrant and tied": lambda x, a, b, c: a(reentrant(b, reentrant(a, reentrant(b, x)))),
}


def with_scheduler(job):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.1, total_steps=9)
    for _ in range(3):
        job.step()
        scheduler.step()


def with_closure(job):
    def closure():
        job.optimizer.zero_grad()
        job.loss().backward()

    job.optimizer.step(closure)
    job.optimizer.step(closure)


def retaining(job):
    job.loss().backward(retain_graph=True)
    job.optimizer.step()


def with_penalty(job):
    loss = job.loss()
    slopes = torch.autograd.grad(loss, list(job.model.parameters()), create_graph=True)
    (loss + sum(slope.square().sum() for slope in slopes)).backward()
    job.optimizer.step()


def with_inputs(job):
    job.loss().backward(inputs=[job.x])
    job.loss().backward(inputs=[job.model.layers[1].weight])
    job.optimizer.step()


def thawing(job):
    job.model.layers[0].requires_grad_(False)
    del job.optimizer.param_groups[0]["params"][-2:]
    job.step()
    job.model.layers[0].requires_grad_(True)
    job.optimizer.add_param_group({"params": job.model.layers[2].parameters(), "amsgrad": True})
    job.step()


def keeping_zeros(job):
    for job.model.compute in (chain, MODELS["tied"], MODELS["tied"]):
        job.loss().backward()
        job.optimizer.step()
        job.optimizer.zero_grad(set_to_none=False)


def with_hook(job):
    def negate(weight):
        weight.grad.neg_()

    job.model.layers[1].weight.register_post_accumulate_grad_hook(negate)
    job.step()


def with_two_optimizers(job):
    other = copy.copy(job.optimizer)
    job.step()
    del other


LOOPS = [with_scheduler, with_closure, retaining, with_penalty, with_inputs, thawing]
LOOPS += [keeping_zeros, with_hook, with_two_optimizers]


def twice(job):
    job.step()
    job.step()


PROGRAMS = {name: (compute, twice) for name, compute in MODELS.items()}
PROGRAMS |= {loop.__name__: (chain, loop) for loop in LOOPS}


def outcome(program, session=None, **options):
    compute, loop = PROGRAMS[program]
    job = Job(compute, session, **options)
    loop(job)
    return job.state()


@pytest.fixture(params=[False, True], ids=["alone", "in a session"])
def session(request):
    with ebbtide.Session("100%") if request.param else contextlib.nullcontext() as opened:
        yield opened


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_gives_the_bits_of_the_plain_loop(program, session):
    assert is_same(outcome(program, session, in_backward=True), outcome(program))


def test_it_goes_with_overlap():
    wanted = outcome("chain")
    with ebbtide.Session("100%") as session:
        assert is_same(outcome("chain", session, in_backward=True, overlap=True), wanted)


def test_it_goes_with_recomputation():
    def run(session=None, **options):
        job = Job(**options)
        job.model.layers = nn.ModuleList(
            nn.Sequential(OrderedDict(mlp=nn.Sequential(layer, nn.Tanh())))
            for layer in job.model.layers
        )
        if session:
            policy = ebbtide.Policy(recompute_layers="all", recompute_modules=["mlp"])
            session.attach(job.model, job.optimizer, policy=policy)
        twice(job)
        return job.state()

    wanted = run()
    with ebbtide.Session("100%") as session:
        assert is_same(run(session, in_backward=True), wanted)


def assert_gradients_die_at_once(job):
    weights, gradients, seen = [layer.weight for layer in job.model.layers], [], []

    def look(weight):
        seen.append([gradient() is not None for gradient in gradients])
        gradients.append(weakref.ref(weight.grad))

    for weight in weights:
        weight.register_post_accumulate_grad_hook(look)
    job.loss().backward()
    assert seen == [[], [False], [False, False]]
    assert all(parameter.grad is None for parameter in job.model.parameters())


@pytest.mark.parametrize("compute", [chain, lambda x, a, b, c: again(c, again(b, again(a, x)))])
def test_each_gradient_is_gone_before_the_next_is_made(compute, session):
    assert_gradients_die_at_once(Job(compute, session, in_backward=True))


def test_under_a_tight_budget_no_gradient_moves():
    def update(model, optimizer):
        optimizer.step()

    run = assert_same_as_resident(
        heavy_model, light_pass, room_mib=32, run_update=update, steps=2, in_backward=True
    )
    assert run.report.optimizer_state.written_bytes > 0
    assert (run.report.gradients.written_bytes, run.report.gradients.read_bytes) == (0, 0)
    assert run.report.peak_bytes <= run.report.budget_bytes


MISTAKES = {
    "our clipping": (lambda job: job.optimizer.clip_grad_norm_(1.0), "clipped"),
    "clipping the norm": (lambda job: clip_grad_norm_(job.model.parameters(), 1.0), "clipped"),
    "clipping values": (lambda job: clip_grad_value_(job.model.parameters(), 1.0), "clipped"),
    "a second backward": (lambda job: job.loss().backward(), "call backward\\(\\) once"),
    "skipping the step": (lambda job: job.optimizer.zero_grad(), "cannot discard"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_after_backward_raises_and_leaves_one_plain_step(mistake):
    job, (make, message) = Job(in_backward=True), MISTAKES[mistake]
    job.loss().backward()
    with pytest.raises(ebbtide.Error, match=message):
        make(job)
    job.optimizer.step()
    job.step()
    assert is_same(job.state(), after_steps(2))


def test_a_scaler_and_create_graph_raise_before_any_update():
    job, other = Job(in_backward=True), Job()
    with pytest.raises(ebbtide.Error, match="GradScaler"):
        torch.amp.GradScaler("cpu").scale(job.loss()).backward()
    with pytest.raises(ebbtide.Error, match="create_graph"):
        job.loss().backward(create_graph=True)
    assert is_same(job.state(), after_steps(0))
    torch.amp.GradScaler("cpu").scale(other.loss()).backward()
    assert clip_grad_norm_(other.model.parameters(), 1.0) > 1


def test_step_raises_if_its_inputs_have_changed_since_backward():
    job = Job(in_backward=True)
    job.loss().backward()
    job.model.layers[0].bias.grad = torch.ones(WIDTH)
    with pytest.raises(ebbtide.Error, match="another gradient"):
        job.optimizer.step()
    job.model.zero_grad()
    job.optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(ebbtide.Error, match="scheduler"):
        job.optimizer.step()
    assert is_same(job.state(), after_steps(1))


STOPPED_GRADIENTS = {
    "detach": lambda x, a, b, c: b(a(x) @ b.weight.detach()),
    "data": lambda x, a, b, c: b(a(x) @ b.weight.data),
    "in a checkpoint": lambda x, a, b, c: b(again(lambda y: a(y) @ b.weight.detach(), x)),
}


@pytest.mark.parametrize("use", STOPPED_GRADIENTS)
def test_backward_never_reads_an_updated_weight(use, session):
    job = Job(STOPPED_GRADIENTS[use], session, in_backward=True)
    try:
        job.step()
    except RuntimeError:
        assert session or use == "in a checkpoint"
        with pytest.raises(ebbtide.Error, match="only some of the weights"):
            job.optimizer.step()
    else:
        assert is_same(job.state(), after_steps(1, STOPPED_GRADIENTS[use]))


def in_the_middle(job, happen):
    return job.model.layers[1].weight.register_hook(lambda _: happen())


def test_a_failed_backward_stops_training_and_saving_until_a_load(session, disk_folder):
    job = Job(chain, session, in_backward=True)
    job.step()
    ebbtide.save(disk_folder, job.model, job.optimizer)
    with in_the_middle(job, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        job.step()
    for go_on in (job.step, job.optimizer.step, lambda: ebbtide.save(disk_folder, job.model)):
        with pytest.raises(ebbtide.Error, match="only some of the weights"):
            go_on()
    ebbtide.load(disk_folder, job.model, job.optimizer)
    job.optimizer.zero_grad()
    job.step()
    assert is_same(job.state(), after_steps(2))


def test_ctrl_c_waits_for_the_end_of_backward_unless_it_is_repeated(session, disk_folder):
    job = Job(chain, session, in_backward=True)
    with in_the_middle(job, lambda: signal.raise_signal(signal.SIGINT)):
        with pytest.raises(KeyboardInterrupt):
            job.step()
        ebbtide.save(disk_folder, job.model, job.optimizer)
        assert is_same(job.state(), after_steps(1))
        job.optimizer.step()
        with in_the_middle(job, lambda: signal.raise_signal(signal.SIGINT)):
            with pytest.raises(KeyboardInterrupt):
                job.step()
            with pytest.raises(ebbtide.Error, match="only some of the weights"):
                job.optimizer.step()


def test_a_copy_keeps_the_option_and_a_dead_optimizer_updates_nothing():
    job = Job(in_backward=True)
    job.step()
    job = pickle.loads(pickle.dumps(job))
    job.loss().backward()
    assert is_same(job.state(), after_steps(2))
    before, job.optimizer = snapshot(job.model), None
    job.loss().backward()
    assert is_same(snapshot(job.model), before)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
@ranks.case
def test_among_ranks_the_update_waits_for_the_exchange(wrap):
    def run(**options):
        job = Job()
        job.x = job.x.detach() + dist.get_rank()
        job.model = (fully_shard if wrap == "fsdp" else nn.parallel.DistributedDataParallel)(
            job.model
        )
        job.optimizer = ebbtide.AdamW(job.model.parameters(), **options)
        twice(job)
        return [p.to_local() if wrap == "fsdp" else p for p in job.model.parameters()]

    wanted = run()
    with pytest.warns(RuntimeWarning, match="after all"):
        assert all(map(torch.equal, run(in_backward=True), wanted))
