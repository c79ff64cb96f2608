"""Random training loops. A seed chooses the model, the optimizer, the policy and the events."""

import contextlib
import copy
import json
import os
import random
import signal
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ebbtide
import pytest
import torch
import torch.nn.functional as F
from random_models import LENGTH, VOCABULARY, random_model
from torch import nn

#: Seeds 0 to 2 have every event between them, and so have 3 to 5, and so on.
SEEDS_PER_DECK = 3

OPTIMIZERS = [
    *[lambda weights: ebbtide.AdamW(weights, overlap=True)] * 3,
    lambda weights: ebbtide.AdamW(weights, overlap=True, amsgrad=True),
    ebbtide.AdamW,
    lambda weights: torch.optim.SGD(weights, lr=1e-3, momentum=0.9),
    torch.optim.Adam,
]
POLICIES = [
    *[None] * 3,
    ebbtide.Policy(swap_layers="all", optimizer_offload="all"),
    ebbtide.Policy(recompute_layers="all", recompute_modules=["body"]),
    ebbtide.Policy(recompute_layers=3, recompute_modules=["body"], swap_layers=2),
]
EVENTS = []


def event(method):
    EVENTS.append(method)
    return method


def events_of(seed):
    deck, hand = divmod(seed, SEEDS_PER_DECK)
    return random.Random(deck).sample(EVENTS, len(EVENTS))[hand::SEEDS_PER_DECK]


def as_array(tensor):
    """Bytes, since NumPy has no bf16. Those of a contiguous tensor are shared with it."""
    raw = tensor.detach().flatten().view(torch.uint8)
    return raw if raw.is_cuda else raw.numpy()


def checksums(items):
    arrays = (as_array(item.detach().cpu()) if torch.is_tensor(item) else item for item in items)
    return [zlib.crc32(array) for array in arrays]


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextlib.contextmanager
def meanwhile(work):
    """Another thread repeats `work`, at least once. Gives the list of its results."""
    results, done = [], threading.Event()

    def repeat():
        while not (results and done.is_set()):
            results.append(work())
            time.sleep(0.001)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
        running.result()


class Loop:
    def __init__(self, seed, folder, session=None, device="cpu"):
        torch.manual_seed(seed)
        self.seeded, self.events, self.folder = random.Random(seed), events_of(seed), Path(folder)
        self.device, self.model = device, random_model(self.seeded).to(device)
        self.blocks = list(dict.fromkeys(self.model[1:-1]))
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = self.seeded.choice(OPTIMIZERS)(self.weights)
        self.kept = [self.any_matrix().detach()]  # views and arrays, which follow their weights
        policy = self.seeded.choice(POLICIES)
        if session:
            session.attach(self.model, self.optimizer, policy=policy)

    def run(self):
        """The name of each event, with the checksums of all that it saw."""
        record = []
        for happen in [Loop.train, *self.events, Loop.look_at_everything]:
            self.seen = []
            happen(self)
            record.append((happen.__name__, self.seen))
        return record

    # The parts of an ordinary step

    def see(self, *items):
        self.seen += checksums(items)

    def any_matrix(self):
        return self.seeded.choice([weight for weight in self.weights if weight.numel() > 1 << 14])

    def gradients(self):
        return [weight.grad for weight in self.weights if weight.grad is not None]

    def loss(self):
        tokens = torch.randint(VOCABULARY, (self.seeded.choice([1, 1, 2, 3]), LENGTH))
        tokens = tokens.to(self.device)
        self.see(logits := self.model(tokens))
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1).flatten())

    def clip(self, *, stock=False):
        if stock or not isinstance(self.optimizer, ebbtide.AdamW):
            self.see(nn.utils.clip_grad_norm_(self.weights, 0.5))
        else:
            self.see(self.optimizer.clip_grad_norm_(0.5))

    def step(self):
        self.optimizer.step()
        owner = self.seeded.choice([self.optimizer, self.optimizer, self.model])
        owner.zero_grad(set_to_none=self.seeded.random() < 0.7)

    def update(self):
        if self.seeded.random() < 0.6:
            self.clip(stock=self.seeded.random() < 0.5)
        self.step()

    def train(self):
        self.loss().backward()
        self.update()

    def look_at_everything(self):
        self.see(*self.kept, *self.model.state_dict().values())
        for weight in self.weights:
            self.see(*self.optimizer.state.get(weight, {}).values())
        assert all(weight.isfinite().all() for weight in self.weights), "NaNs would hide a fault"

    # Passes

    @event
    def accumulate(self):
        self.loss().backward()
        self.train()

    @event
    def interleave_two_graphs(self):
        for loss in self.loss(), self.loss():
            loss.backward()
        self.update()

    @event
    def run_backward_twice(self):
        loss = self.loss()
        loss.backward(retain_graph=True)
        loss.backward()
        self.update()

    @event
    def skip_a_step(self):
        self.loss().backward()
        self.clip()
        self.optimizer.zero_grad()

    @event
    def use_a_weight_outside_its_module(self):
        (self.loss() + self.any_matrix().norm()).backward()
        self.update()

    @event
    def autocast(self):
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.loss()
        loss.backward()
        self.update()

    @event
    def evaluate(self):
        self.train()
        self.model.eval()
        with self.seeded.choice([torch.no_grad, torch.inference_mode])():
            self.loss()
        self.model.train()

    @event
    def fail_in_forward(self):
        with pytest.raises(IndexError):
            self.model(torch.full((1, LENGTH), VOCABULARY, device=self.device))

    # Edits between steps

    @event
    def freeze_a_block(self):
        self.seeded.choice(self.blocks).body.requires_grad_(False)

    @event
    def halve_the_learning_rate(self):
        self.optimizer.param_groups[0]["lr"] /= 2

    @event
    def edit_weights(self):
        with torch.no_grad():
            self.any_matrix().mul_(0.9)
        as_array(self.any_matrix())[:40_000] = 0xB0 + self.seeded.randrange(8)
        weight = self.any_matrix()
        weight.data = weight.data * 0.9

    @event
    def edit_the_state(self):
        for tensor in self.optimizer.state.get(self.any_matrix(), {}).values():
            if tensor.dim() and tensor.is_floating_point():
                tensor.mul_(0.5)

    @event
    def cast_and_cast_back(self):
        dtype = self.weights[0].dtype
        self.model.half().to(dtype)

    @event
    def evaluate_an_average(self):
        average = [weight.detach().clone() for weight in self.weights]
        self.train()
        real = [weight.data.clone() for weight in self.weights]
        for weight, mean in zip(self.weights, average, strict=True):
            weight.data.copy_(mean.lerp_(weight.detach(), 0.1))
        with torch.no_grad():
            self.loss()
        for weight, value in zip(self.weights, real, strict=True):
            weight.data.copy_(value)

    # Looks right after a step, which may still be pending

    @event
    def copy_weights(self):
        copiers = [
            torch.tensor,
            copy.deepcopy,
            lambda weight: torch.tensor(weight[0].tolist()),
            lambda weight: torch.as_tensor(weight, dtype=torch.float64),
            lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
            lambda weight: torch.from_dlpack(weight.detach()),
            lambda weight: weight.new_empty(0, dtype=torch.uint8).set_(weight.untyped_storage()),
            lambda weight: weight.new_tensor(weight),
        ]
        self.train()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of better spellings
            for copier in self.seeded.sample(copiers, 4):
                self.see(copier(self.any_matrix()))

    @event
    def keep_views_and_arrays(self):
        self.kept += [self.any_matrix().detach()[1:], as_array(self.any_matrix())]
        self.train()
        self.see(*reversed(self.kept))

    @event
    def keep_a_list_of_gradients(self):
        gradients = None
        for _ in range(2):
            self.loss().backward()
            gradients = gradients or self.gradients()
            for gradient in gradients:
                gradient.div_(8)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)
        self.see(*gradients)

    # Clipping

    @event
    def read_clipped_gradients(self):
        self.loss().backward()
        early = as_array(self.seeded.choice(self.gradients()))
        self.clip()
        self.see(early, *self.gradients()[::2])
        self.step()

    @event
    def edit_clipped_gradients(self):
        self.loss().backward()
        self.clip()
        edits = [
            lambda weight: weight.grad.add_(torch.randn_like(weight.grad), alpha=1e-3),
            lambda weight: weight.grad.data.mul_(2),
            lambda weight: setattr(weight, "grad", weight.grad / 2),
            lambda weight: nn.utils.clip_grad_value_(weight, 1e-4),
            lambda weight: None,
        ]
        for weight in self.weights:
            if weight.grad is not None:
                self.seeded.choice(edits)(weight)
        self.step()

    @event
    def accumulate_on_clipped_gradients(self):
        self.loss().backward()
        self.clip()
        self.train()

    # Hooks

    @event
    def hook_gradients(self):
        first, second = self.weights[0], self.weights[-1]
        with (
            first.register_hook(lambda gradient: gradient * 2),
            second.register_post_accumulate_grad_hook(lambda weight: self.see(weight.grad.neg_())),
        ):
            self.train()

    @event
    def hook_modules(self):
        block, other = self.seeded.choice(self.blocks), self.any_matrix()
        with (
            self.model[0].register_forward_pre_hook(lambda *_: self.see(other)),
            block.register_forward_hook(lambda _, inputs, output: output + inputs[0]),
            block.register_full_backward_hook(lambda _, __, gradients: self.see(*gradients)),
        ):
            self.train()

    @event
    def step_inside_a_hook(self):
        last_to_get_its_gradient = self.model[0].weight
        with last_to_get_its_gradient.register_post_accumulate_grad_hook(lambda _: self.step()):
            self.loss().backward()
        self.see(*self.weights)

    # Threads and processes

    @event
    def read_in_a_thread(self):
        self.train()
        in_a_thread(lambda: self.see(*self.weights))

    @event
    def write_in_a_thread(self):
        self.train()
        weight = self.any_matrix()
        in_a_thread(lambda: weight.detach().mul_(0.9))

    @event
    def read_during_training(self):
        constants = [block.constant for block in self.blocks]
        with meanwhile(lambda: tuple(checksums(constants))) as readings:
            self.train()
        self.seen += sorted(set(readings))

    @event
    def write_during_training(self):
        # Bytes count exactly, whatever type the model has.
        counters = [as_array(block.tally)[::1024] for block in self.blocks]

        def count():
            for counter in counters:
                counter += 1

        with meanwhile(count) as rounds:
            self.train()
        for counter in counters:
            counter -= len(rounds) % 256
        self.see(*(block.tally for block in self.blocks))

    @event
    def fork_a_child_that_looks_later(self):
        if self.device != "cpu":
            return  # CUDA does not survive a fork
        self.train()
        report, (wait, go) = self.folder / "child.json", os.pipe()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                os.close(go)
                os.read(wait, 1)
                report.write_text(json.dumps(checksums(self.weights)))
                os._exit(0)
            finally:
                os._exit(1)
        try:
            for weight in self.weights[::2]:
                weight.detach().mul_(0.9)
            self.train()
            self.see(*self.weights)
        finally:
            os.close(go)
            os.close(wait)
            _, status = os.waitpid(child, 0)
        assert status == 0
        self.seen += json.loads(report.read_text())

    # Checkpoints

    @event
    def go_back_with_torch_save(self):
        owners, path = (self.model, self.optimizer), self.folder / "state.pt"
        torch.save([owner.state_dict() for owner in owners], path)
        self.train()
        for owner, state in zip(owners, torch.load(path), strict=True):
            owner.load_state_dict(state)

    @event
    def go_back_with_ebbtide_save(self):
        ebbtide.save(self.folder / "checkpoint", self.model, self.optimizer)
        self.train()
        ebbtide.load(self.folder / "checkpoint", self.model, self.optimizer)
