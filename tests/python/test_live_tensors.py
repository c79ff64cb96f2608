"""Parameters, gradients and optimizer state leave memory, and stay ordinary tensors."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ebbtide
import pytest
import torch
import torch.utils.flop_counter
import training
import transformers
from budgets import MIB, is_evicted, tight_session, within_budget
from torch import nn
from training import (
    LanguageModel,
    assert_same_as_resident,
    assert_same_tensors,
    heavy_model,
    light_pass,
    tokens,
    train,
)

ROOM_MIB = 32
either_mode = pytest.mark.parametrize(
    "overlap", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["inline", "overlap"]
)


def bert():
    config = transformers.BertConfig(
        vocab_size=512,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=6,
    )
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=512, d_model=384, d_ff=1536, num_layers=4, num_heads=6, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def labelled_pass(model, step):
    batch = tokens(2, 16)
    loss = model(batch, labels=batch).loss
    loss.backward()
    return loss


def convolutional():
    def stage(inputs):
        return nn.Sequential(
            nn.Conv2d(inputs, 256, 3, padding=1), nn.BatchNorm2d(256), nn.ReLU(True)
        )

    model = nn.Sequential(stage(3), *(stage(256) for _ in range(20)))
    return model.to(memory_format=torch.channels_last)


def torch_encoder():
    """Its attention uses `out_proj.weight` without calling `out_proj`."""
    layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
    return nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)


class BorrowingBlock(training.Block):
    def forward(self, x):
        hidden = nn.functional.linear(self.norm(x), self.mlp.up.weight.t().t()).relu()
        return x + hidden @ self.mlp.down.weight.T + self.attention(x)


def mapped_at_odd_addresses():
    model = heavy_model()
    for parameter in model.parameters():
        parameter.data = training.misaligned(parameter)
    return model


def pass_over(*shape, evaluate=False):
    def run_pass(model, step):
        batch = torch.randn(shape)
        with torch.no_grad():
            held_out = model.eval()(batch).sum() if evaluate else 0
        loss = (model.train()(batch) * batch.mean()).sin().mean()
        loss.backward()
        return loss + held_out

    return run_pass


def accumulate(model, step):
    return light_pass(model, step) + light_pass(model, step)


def infer_first(model, step):
    with torch.inference_mode():
        held_out = model(tokens(2, 16)).item()
    return light_pass(model, step) + held_out


def pass_on_another_thread(model, step):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(light_pass, model, step).result()


def skip_a_layer(model, step):
    layers = model.layers
    model.layers = layers[: len(layers) - step % 2]
    loss = light_pass(model, step)
    model.layers = layers
    return loss


CASES = {
    "encoder": (bert, labelled_pass),
    "encoder-decoder": (t5, labelled_pass),
    "convolutional": (convolutional, pass_over(2, 3, 6, 6)),
    "TransformerEncoderLayer": (torch_encoder, pass_over(2, 16, 384, evaluate=True)),
    "borrowed weight": (partial(LanguageModel, 512, 6, BorrowingBlock), light_pass),
    "misaligned": (mapped_at_odd_addresses, light_pass),
    "inference mode": (heavy_model, infer_first),
    "another thread": (heavy_model, pass_on_another_thread),
    "accumulation": (heavy_model, accumulate),
    "changing control flow": (heavy_model, skip_a_layer),
}


def assert_all_paged(report):
    for role in (report.parameters, report.gradients, report.optimizer_state):
        assert min(role.read_bytes, role.written_bytes) > 20 * MIB


@either_mode
@pytest.mark.parametrize("case", CASES)
def test_same_numbers(case, overlap):
    assert_all_paged(assert_same_as_resident(*CASES[case], room_mib=40, overlap=overlap).report)


@either_mode
def test_a_scheduler_and_gradients_zeroed_in_place(overlap):
    def make_optimizer(parameters, lr):
        optimizer = ebbtide.AdamW(parameters, lr=lr, overlap=overlap)
        optimizer.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    def update(model, optimizer):
        optimizer.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.schedule.step()
        (optimizer if optimizer.schedule.last_epoch % 3 else model).zero_grad(set_to_none=False)

    paged = assert_same_as_resident(
        heavy_model,
        skip_a_layer,
        room_mib=ROOM_MIB,
        make_optimizer=make_optimizer,
        run_update=update,
        steps=5,
    )
    assert_all_paged(paged.report)


@either_mode
def test_bf16_with_master_weights_and_amsgrad(overlap):
    def tiny_pass(model, step):
        loss = model(tokens(1, 2))
        loss.backward()
        return loss

    paged = assert_same_as_resident(
        lambda: heavy_model().bfloat16(), tiny_pass, room_mib=24, amsgrad=True, overlap=overlap
    )
    assert_all_paged(paged.report)


@pytest.mark.parametrize(
    "stock",
    [
        torch.optim.AdamW,
        pytest.param(partial(torch.optim.SGD, momentum=0.9), marks=pytest.mark.thorough),
    ],
)
def test_stock_optimizers_and_stock_clipping(stock):
    report = assert_same_as_resident(
        heavy_model, light_pass, room_mib=ROOM_MIB, make_optimizer=stock
    ).report
    assert report.optimizer_state.peak_disk_bytes > 40 * MIB
    assert report.peak_bytes <= report.budget_bytes


@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_of_many_budgets_is_built_and_trained_within_one(overlap):
    train(heavy_model, light_pass, overlap=overlap)
    with tight_session(ROOM_MIB) as session:
        model = heavy_model()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=overlap)
        session.attach(model, optimizer)
        with within_budget(session):
            for step in range(4):
                light_pass(model, step)
                training.update(model, optimizer)
            with torch.no_grad():
                model(tokens(2, 16))
        report = session.report()
    assert report.stray_overshoots == 0
    assert report.peak_bytes <= report.budget_bytes
    assert report.swap_bytes > 6 * ROOM_MIB * MIB


def test_with_accumulation_optimizer_state_makes_one_round_trip_a_step():
    train(heavy_model, light_pass, steps=1)
    report = train(heavy_model, accumulate, session=tight_session(64), steps=5).report
    state = report.optimizer_state
    assert 3 * state.total_bytes < state.written_bytes <= 5 * state.total_bytes
    assert state.read_bytes <= 5 * state.total_bytes


def test_frozen_weights_are_written_once():
    def frozen_base():
        model = heavy_model().requires_grad_(False)
        model.embedding.requires_grad_(True)
        return model

    weights = assert_same_as_resident(frozen_base, light_pass, room_mib=ROOM_MIB, steps=6).report
    assert weights.parameters.written_bytes < 1.1 * weights.parameters.total_bytes
    assert weights.parameters.read_bytes > 4 * weights.parameters.total_bytes


def test_a_model_built_before_the_session_keeps_its_views_and_ties():
    model = heavy_model()
    model.head.weight = nn.Parameter(model.embedding.weight.detach())
    row = model.layers[0].mlp.up.weight.detach()[3]
    wanted = copy.deepcopy(model.state_dict())
    with tight_session(-30) as session:
        session.attach(model)
        assert session.report().parameters.disk_bytes > 30 * MIB
        assert_same_tensors(model.state_dict(), wanted)
        assert model.head.weight.data_ptr() == model.embedding.weight.data_ptr()
        row.fill_(7)
        assert model.layers[0].mlp.up.weight[3].eq(7).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_larger_than_the_budget(dtype, disk_folder):
    bert().to(dtype).save_pretrained(disk_folder)

    def load():
        return transformers.BertForMaskedLM.from_pretrained(
            disk_folder, dtype=torch.float32
        ).train()

    report = assert_same_as_resident(load, labelled_pass, room_mib=40).report
    assert_all_paged(report)
    assert report.peak_bytes <= report.budget_bytes


# What users do to tensors between steps. Each returns what it saw.


def printed(model, optimizer, folder):
    return [str(parameter) for parameter in model.parameters()]


def listed(model, optimizer, folder):
    return [parameter.tolist()[0] for parameter in list(model.parameters())[5:9]]


def sums(tensors):
    return [tensor.double().sum().item() for tensor in tensors]


def state_dicts(model, optimizer, folder):
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    return sums(moments) + sums(model.state_dict().values())


def torch_saved(model, optimizer, folder):
    torch.save((model, optimizer.state_dict()), f"{folder}/both.pt")
    loaded, state = torch.load(f"{folder}/both.pt", weights_only=False)
    optimizer.load_state_dict(state)
    return sums(loaded.parameters())


def loaded_over(model, optimizer, folder):
    model.load_state_dict({name: 0.5 * value for name, value in model.state_dict().items()})


def saved_pretrained(model, optimizer, folder):
    model.save_pretrained(folder)
    return sums(type(model).from_pretrained(folder).parameters())


def written_through_data(model, optimizer, folder):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
        parameter.detach().numpy()[0] += 0.01


def averaged(model, optimizer, folder):
    if not hasattr(optimizer, "average"):
        optimizer.average = copy.deepcopy(model).eval()
    with torch.no_grad():
        for mean, weight in zip(optimizer.average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
        return optimizer.average(tokens(2, 16)).logits.sum().item()


def swapped_and_restored(model, optimizer, folder):
    for parameter in model.parameters():
        parameter.data.neg_()
    torch.save(model.state_dict(), f"{folder}/swapped.pt")
    for parameter in model.parameters():
        parameter.data.neg_()


def read_by_another_thread(model, optimizer, folder):
    optimizer.wait()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(sums, model.parameters()).result()


@either_mode
@pytest.mark.parametrize(
    "access",
    [
        printed,
        listed,
        state_dicts,
        torch_saved,
        loaded_over,
        saved_pretrained,
        written_through_data,
        averaged,
        swapped_and_restored,
        read_by_another_thread,
    ],
)
def test_evicted_tensors_are_ordinary(access, overlap, disk_folder):
    seen = []

    def update(model, optimizer):
        training.update(model, optimizer)
        seen.append(access(model, optimizer, disk_folder))

    paged = assert_same_as_resident(
        bert, labelled_pass, room_mib=48, run_update=update, overlap=overlap, steps=2
    )
    assert paged.report.parameters.peak_disk_bytes > 20 * MIB
    assert seen[2:] == seen[:2]


@pytest.mark.parametrize("parts", [1, 1024], ids=["mapped", "in the heap"])
def test_memory_that_is_freed_between_steps_is_not_held_against_the_next(parts):
    pins = []

    def update(model, optimizer):
        training.update(model, optimizer)
        passing = [b"x" * (64 * MIB // parts) for _ in range(parts)]
        torch.ones(MIB)  # at which the session sees it
        pins.extend(passing[127::128])  # so that the heap cannot shrink by itself
        del passing

    assert_same_as_resident(heavy_model, light_pass, room_mib=32, run_update=update, steps=2)


def test_overlap_returns_before_the_update_and_leaves_the_users_modes_alone():
    train(heavy_model, light_pass)
    with tight_session(ROOM_MIB) as session:
        model = heavy_model()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        light_pass(model, 0)
        with torch.device("cpu"), torch.utils.flop_counter.FlopCounterMode(display=False):
            optimizer.step()
        assert session.report().optimizer_state.peak_resident_bytes == 0
        with torch.device("cpu"):
            light_pass(model, 1)
        assert session.report().optimizer_state.peak_disk_bytes > 80 * MIB
        torch.set_default_device("cpu")
        optimizer.step()
        torch.set_default_device(None)
        del torch._GLOBAL_DEVICE_CONTEXT.device_context  # PyTorch 2.8 trips over what that leaves
        optimizer.wait()
        assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_overlap_shows_no_stale_weight_inside_forward():
    seen = []

    def peeking_model():
        model = heavy_model()
        last = model.layers[-1].mlp.down
        model.layers[0].register_forward_hook(
            lambda *_: seen.append((repr(last.weight), last.bias.tolist(), model.head.weight.sum()))
        )
        return model

    assert_same_as_resident(peeking_model, light_pass, room_mib=ROOM_MIB, overlap=True)
    assert seen[3:] == seen[:3]


def test_a_forked_child_keeps_its_own_view_of_evicted_weights():
    def child(model, pipe):
        torch.set_num_threads(1)
        pipe.recv()
        pipe.send(sums(model.parameters()))
        for parameter in model.parameters():
            parameter.data.zero_()

    def fork_and_train_on(model, optimizer):
        before = [p.detach().numpy().astype("float64").sum() for p in model.parameters()]
        ours, theirs = multiprocessing.Pipe()
        forking = multiprocessing.get_context("fork")
        process = forking.Process(target=child, args=(model, theirs), daemon=True)
        process.start()
        training.update(model, optimizer)
        ours.send("now")
        assert ours.recv() == pytest.approx(before, abs=1e-6)
        process.join()
        assert process.exitcode == 0

    paged = assert_same_as_resident(
        heavy_model, light_pass, room_mib=ROOM_MIB, run_update=fork_and_train_on
    )
    assert_all_paged(paged.report)


def test_training_goes_on_after_close_and_in_a_new_session():
    def run(open_session):
        torch.manual_seed(0)
        model = heavy_model()
        optimizer = ebbtide.AdamW(model.parameters(), overlap=True)
        for step in range(4):
            session = open_session(step) if step % 2 == 0 else None
            if session:
                session.attach(model, optimizer)
            light_pass(model, step)
            training.update(model, optimizer)
            if session:
                assert session.report().parameters.disk_bytes > 0
                session.close()
                assert not any(map(is_evicted, model.parameters()))
        return model.state_dict()

    wanted = run(lambda step: None)
    assert_same_tensors(run(lambda step: tight_session(-120 if step else -30)), wanted)
