"""The promises, on a device."""

import contextlib
import copy
import functools
import io
import tempfile

import ebbtide
import gpu_training
import torch
import torch.nn.functional as F
from ebbtide import Policy, moe
from ebbtide._base import folders
from ebbtide._device import memory
from gpu_training import (
    LanguageModel,
    assert_same,
    assert_same_as_plain,
    assert_same_tensors,
    device,
    gpu,
    llama,
    loss_of,
    on_host,
    one_pass,
    open_session,
    plain,
    small_model,
    train,
    update,
)
from registry import case, raises
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Block, NoisyBlock


@contextlib.contextmanager
def trained(make_model=small_model, **options):
    """A session, a model and an optimizer, after one step and one more backward pass."""
    with open_session(int(0.3 * plain().peak_bytes)) as session:
        model = make_model()
        optimizer = ebbtide.AdamW(model.parameters(), **options)
        session.attach(model, optimizer)
        one_pass(model)
        update(model, optimizer)
        one_pass(model)
        yield session, model, optimizer


def push_out_the_weights(model):
    """By fetching the gradients, of which there are too many to fit beside them."""
    on_host({name: weight.grad for name, weight in model.named_parameters()})


def state_of(model, optimizer):
    state = optimizer.state_dict()["state"]
    arrays = {f"{i}.{name}": array for i in state for name, array in state[i].items()}
    return on_host(model.state_dict() | arrays)


def in_bf16():
    return small_model().bfloat16()


# The same numbers, within the budget


@case(0.8, 0.3)
def every_budget_gives_the_same_bits(share):
    report = assert_same_as_plain(share=share)
    assert report.to_host_bytes > 0
    if share < 0.5:
        for role in (report.activations, report.parameters, report.optimizer_state):
            assert role.to_device_bytes > 0, report


@case()
def on_another_stream():
    budget_bytes = int(0.3 * plain().peak_bytes)
    with gpu.stream(gpu.Stream()):
        run = train(device_memory=budget_bytes)
    gpu.synchronize()
    assert_same(run, plain())
    assert run.peak_bytes <= budget_bytes, run.report


@case()
def an_ample_budget_moves_nothing():
    assert assert_same_as_plain(share=4).to_host_bytes == 0


@case()
def a_llama_with_tied_weights():
    assert_same_as_plain(functools.partial(llama, tie_word_embeddings=True), steps=2)


@case("planned", "virtual")
def bf16_with_master_weights(mode):
    policy = Policy(optimizer_mode=mode)
    report = assert_same_as_plain(in_bf16, policy=policy, amsgrad=True, steps=2)
    assert (report.optimizer_state.mapped_bytes > 0) == (mode == "virtual"), report


@case("planned", "virtual")
def moments_in_eight_bits(mode):
    policy = Policy(optimizer_mode=mode)
    assert_same_as_plain(in_bf16, policy=policy, overlap=mode == "planned", state_bits=8, steps=2)


@case()
def the_host_updates_alike_under_every_budget():
    peak_bytes = plain().peak_bytes
    policy = Policy(optimizer_mode="host")
    ample, tight = (train(device_memory=int(s * peak_bytes), policy=policy) for s in (4, 0.3))
    assert_same(tight, ample)
    assert tight.peak_bytes <= 0.3 * peak_bytes, tight.report
    assert tight.report.optimizer_state.peak_device_bytes == 0
    torch.testing.assert_close(tight.losses, plain().losses, rtol=1e-3, atol=0)


@case()
def what_ram_cannot_hold_goes_to_disk():
    before, memory.PINNED_BYTES = memory.PINNED_BYTES, plain().peak_bytes // 4
    try:
        report = assert_same_as_plain(share=0.3)
        assert report.peak_pinned_bytes <= memory.PINNED_BYTES, report
    finally:
        memory.PINNED_BYTES = before
    assert report.swap_bytes > 0
    assert report.optimizer_state.read_bytes + report.activations.read_bytes > 0


@case(torch.float32, torch.bfloat16, torch.float16)
def adamw_with_no_session_follows_the_one_on_the_cpu(dtype):
    torch.manual_seed(0)
    start, gradients = torch.randn(70, 50).to(dtype), torch.randn(4, 70, 50).to(dtype)
    masters = []
    for place in ("cpu", device()):
        weight = nn.Parameter(start.to(place, copy=True).t())
        optimizer = ebbtide.AdamW([weight], lr=0.01, amsgrad=True, maximize=True)
        for step, gradient in enumerate(gradients):
            weight.grad = gradient.t().contiguous().to(place)
            norm = optimizer.clip_grad_norm_(1.0)
            torch.testing.assert_close(norm, gradient.float().norm())
            optimizer.step()
            if step == 1:
                weight.data[0] = 3  # which the master weights must follow
        masters.append(on_host({0: optimizer.state_dict()["state"][0].get("master", weight)})[0])
    torch.testing.assert_close(masters[0][1:], masters[1][1:])
    # On the CPU a bf16 weight keeps its remainder, of at most half its last place.
    torch.testing.assert_close(*masters, rtol=1e-5, atol=2**-7 if dtype is torch.bfloat16 else 1e-5)


def zeroing_in_place(model, optimizer):
    optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def editing_after_clipping(model, optimizer):
    optimizer.clip_grad_norm_(0.01)
    for layer in model.layers[::2]:
        layer.mlp.up.weight.grad.add_(1e-5)
    assert nn.utils.get_total_norm([model.head.weight.grad]).item() < 0.01
    optimizer.step()
    model.zero_grad(set_to_none=False)


@case(False, True)
def gradients_read_as_clipped(overlap):
    assert_same_as_plain(overlap=overlap, run_update=editing_after_clipping, steps=2)


@case()
def the_bare_address_of_a_weight_that_awaits_its_update_is_refused():
    def peek(model, optimizer):
        update(model, optimizer)
        with raises(RuntimeError, "put off a change"), torch._C.DisableTorchFunction():
            model.layers[0].mlp.up.weight.data_ptr()

    train(device_memory=2 * plain().peak_bytes, overlap=True, run_update=peek, steps=1)


@case("set_to_none", "in_place")
def overlap(zeroing):
    run_update = update if zeroing == "set_to_none" else zeroing_in_place
    assert_same_as_plain(overlap=True, run_update=run_update)


def accumulating(model):
    first, second = loss_of(model), loss_of(model)
    first.backward(retain_graph=True)
    second.backward()
    first.backward()
    return second


@case()
def micro_batches_in_any_order():
    assert_same_as_plain(small_model, accumulating, steps=2)


class Recomputed(Block):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Recomputed):
    reentrant = True


@case("plain", "reentrant")
def gradient_checkpointing(kind):
    block = Reentrant if kind == "reentrant" else Recomputed
    assert_same_as_plain(
        functools.partial(small_model, block=block, dropout=0.1), share=0.5, steps=2
    )


@case()
def a_tensor_that_is_filled_after_it_is_saved():
    assert_same_as_plain(functools.partial(small_model, block=NoisyBlock), steps=2)


class Scaling:
    """Mixed precision, with a first step that overflows."""

    def run_pass(self, model):
        if not hasattr(model, "scaler"):
            model.scaler = torch.amp.GradScaler(device().type, 2.0**40, backoff_factor=2.0**-32)
        with torch.autocast(device().type, torch.float16):
            loss = loss_of(model)
        model.scaler.scale(loss).backward()
        return loss

    def run_update(self, model, optimizer):
        model.scaler.unscale_(optimizer)
        optimizer.clip_grad_norm_(1.0)
        model.scaler.step(optimizer)
        model.scaler.update()
        optimizer.zero_grad()
        assert model.scaler.get_scale() == 256


@case()
def autocast_and_grad_scaler():
    loop = Scaling()
    assert_same_as_plain(small_model, loop.run_pass, run_update=loop.run_update, share=0.5)


@case("fused", "foreach")
def a_stock_optimizer_and_stock_clipping(kind):
    options = {"make_optimizer": torch.optim.AdamW, kind: True, "steps": 2}
    wanted = train(**options)
    assert_same(train(device_memory=int(0.6 * wanted.peak_bytes), **options), wanted)


@case()
def placement_by_hand():
    policy = Policy(swap_layers=2, recompute_layers=1, optimizer_offload="all")
    report = assert_same_as_plain(share=4, policy=policy)
    assert report.activations.to_host_bytes > 0
    assert report.optimizer_state.to_host_bytes > 0
    assert report.parameters.to_host_bytes == 0


@case()
def a_policy_that_recomputes():
    assert_same_as_plain(small_model, share=0.5, steps=2, policy=Policy(recompute_layers="all"))


class Sparse(Block):
    def __init__(self, width):
        super().__init__(width)
        self.mlp = moe.MoELayer(width, width, num_experts=4, topk=2)


@case()
def a_mixture_of_experts():
    assert_same_as_plain(functools.partial(small_model, block=Sparse), share=0.5, steps=2)


def compiled_by_layer():
    model = small_model()
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    return model


@case()
def layers_that_are_compiled():
    assert_same_as_plain(compiled_by_layer, share=0.5, steps=2)


@case()
def too_small_a_budget_is_reported():
    with raises(ebbtide.BudgetError, "device"):
        train(device_memory=plain().peak_bytes // 50)


# A tensor stays a tensor, or raises


class Table(nn.Linear):
    def forward(self, count):
        return self.weight[:count]  # a view that outlives the call


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.flatten(0, 1).t() @ gradient.flatten(0, 1)


class Borrowing(LanguageModel):
    """Uses weights everywhere but in their own modules."""

    def __init__(self, width, depth):
        super().__init__(width, depth)
        self.positions = Table(width, width)
        self.mix = nn.Linear(width, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)

    def forward(self, tokens):
        positions, early_view = self.positions(1), self.head.weight.t()
        x = F.embedding(tokens, self.embedding.weight)
        for layer in self.layers:
            x = layer(x)
        x = checkpoint(
            self.recomputed, Product.apply(x + positions, self.mix.weight), use_reentrant=False
        )
        return F.cross_entropy((x @ early_view).flatten(0, 1), tokens.roll(-1, 1).flatten())

    def recomputed(self, x):
        return self.layers[0](self.layers[1](x @ self.frozen.weight @ self.mix.weight))


def penalized(model):
    loss = sum(1e-3 * weight.square().sum() for weight in model.mix.parameters()) + loss_of(model)
    loss.backward()
    return loss


@case(False, True)
def weights_outside_their_own_module(overlap):
    assert_same_as_plain(_BORROWING, penalized, overlap=overlap)


_BORROWING = functools.partial(small_model, Borrowing)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


class Tracelessly(nn.Linear):
    """Writes to its weight as a custom kernel does: PyTorch counts no version."""

    def forward(self, x):
        with (
            torch.no_grad(),
            torch.autograd.grad_mode._unsafe_preserve_version_counter(self.weight),
        ):
            self.weight.mul_(0.9)
        return super().forward(x)


class SelfEditing(LanguageModel):
    def __init__(self, width, depth):
        super().__init__(width, depth)
        self.embedding.max_norm = 1.0
        self.embedding.requires_grad_(False)
        self.layers[0].mlp.up = Clamping(width, 4 * width).requires_grad_(False)
        self.layers[1].mlp.up = Tracelessly(width, 4 * width).requires_grad_(False)


@case()
def a_forward_that_writes_to_its_weights():
    assert_same_as_plain(functools.partial(small_model, SelfEditing), share=0.3)


def editing(model, optimizer):
    with torch.no_grad():
        for layer in model.layers:
            layer.mlp.up.weight.grad.mul_(2)
            layer.mlp.down.weight.data[0] = 0.5
            layer.attention.qkv.weight.view(-1)[::2].neg_()
        model.head.weight.data = model.head.weight * 0.5
    update(model, optimizer)
    optimizer.state[model.embedding.weight]["exp_avg"][1:].mul_(3)


@case()
def edits_between_steps():
    assert_same_as_plain(run_update=editing, share=0.3, steps=2)


def evaluating(model):
    with torch.inference_mode():
        loss_of(model)
    with torch.no_grad():
        loss_of(model)
    return one_pass(model)


@case()
def evaluation_between_steps():
    assert_same_as_plain(small_model, evaluating, steps=2, share=0.3)


@case()
def evicted_tensors_can_be_printed_copied_and_pickled():
    with trained(in_bf16) as (session, model, optimizer):
        wanted = state_of(model, optimizer)
        weight = model.layers[0].mlp.up.weight
        assert repr(weight).startswith("Parameter containing:\ntensor(")
        assert "tensor(" in repr(optimizer.state[weight]["master"])
        twin = copy.deepcopy(model.layers[0])
        assert type(twin.mlp.up.weight) is nn.Parameter
        assert torch.equal(twin.mlp.up.weight, weight)
        del twin

        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        update(model, optimizer)
        file.seek(0)
        weights, state = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert_same_tensors(state_of(model, optimizer), wanted)
        report = session.report().device
        assert report.peak_bytes <= report.budget_bytes, report


@case()
def access_that_goes_around_python_is_right():
    with trained() as (_, model, _):
        wanted = on_host(dict(model.named_parameters()))
        push_out_the_weights(model)
        with torch._C.DisableTorchFunction():
            assert_same_tensors(on_host(dict(model.named_parameters())), wanted)


@case()
def a_bare_address_is_refused_unless_it_is_fetched():
    with trained() as (session, model, _):
        weight = model.embedding.weight
        push_out_the_weights(model)
        on_host(model.layers.state_dict())
        with raises(RuntimeError, "session.fetch"), torch._C.DisableTorchFunction():
            weight.data_ptr()
        with session.fetch(weight), torch._C.DisableTorchFunction():
            assert type(weight) is nn.Parameter
            assert weight.data_ptr()


@case()
def an_address_stays_valid_until_the_next_pass():
    with trained() as (_, model, _):
        first = model.embedding.weight
        address, storage = first.data_ptr(), first.untyped_storage()
        push_out_the_weights(model)
        on_host(model.state_dict())
        assert storage.data_ptr() == address
        one_pass(model)
        push_out_the_weights(model)
        on_host(model.state_dict())
        with raises(RuntimeError, "session.fetch"):
            storage.data_ptr()


@case()
def a_weight_that_is_exported_stays_in_place():
    with trained() as (_, model, optimizer):
        weight = model.embedding.weight
        exported = weight.detach()
        capsule, address = exported.__dlpack__(), exported.data_ptr()
        update(model, optimizer)
        one_pass(model)
        push_out_the_weights(model)
        with torch._C.DisableTorchFunction():
            assert weight.data_ptr() == address
        del capsule


@case("planned", "virtual", "host")
def a_checkpoint_resumes_to_the_same_bits(mode):
    budget_bytes = int(0.3 * plain().peak_bytes)

    def run(act):
        with open_session(budget_bytes) as session:
            model = in_bf16()
            optimizer = ebbtide.AdamW(model.parameters())
            session.attach(model, optimizer, policy=Policy(optimizer_mode=mode))
            act(model, optimizer)
            torch.manual_seed(1)
            one_pass(model)
            update(model, optimizer)
            assert session.report().device.peak_bytes <= budget_bytes
            return state_of(model, optimizer)

    def step_and_save(model, optimizer):
        one_pass(model)
        update(model, optimizer)
        ebbtide.save(folder, model, optimizer)

    with tempfile.TemporaryDirectory(dir=folders.swap_folders(None)[0]) as folder:
        wanted = run(step_and_save)
        assert_same_tensors(run(functools.partial(ebbtide.load, folder)), wanted)


@case()
def training_goes_on_after_close_and_in_another_session():
    budget_bytes = int(0.4 * plain().peak_bytes)
    torch.manual_seed(0)
    model = small_model().to(device())
    optimizer = ebbtide.AdamW(model.parameters(), lr=1e-3)
    for device_memory in (budget_bytes, None, budget_bytes):
        with open_session(device_memory) as session:
            if session:
                session.attach(model, optimizer)
            loss = loss_of(model)
        loss.backward()
        update(model, optimizer)
        arrays = [array for state in optimizer.state.values() for array in state.values()]
        assert {type(tensor) for tensor in (*model.parameters(), *arrays)} == {
            nn.Parameter,
            torch.Tensor,
        }
    assert_same_tensors(on_host(model.state_dict()), plain().weights)


@case()
def a_model_can_be_built_on_the_device_within_the_budget():
    def build():
        torch.manual_seed(0)
        with torch.device(device()):
            return LanguageModel(width=gpu_training.scale.width, depth=4 * gpu_training.scale.depth)

    wanted = on_host(build().state_dict())
    budget_bytes = sum(weight.nbytes for weight in wanted.values()) // 2
    with open_session(budget_bytes) as session:
        assert_same_tensors(on_host(build().state_dict()), wanted)
        assert session.report().device.peak_bytes <= budget_bytes
