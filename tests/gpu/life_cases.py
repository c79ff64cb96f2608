"""A model that is larger than the device, from its arrival to the time after close()."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import ebbtide
import gpu_training
import torch
from ebbtide._base import folders
from gpu_training import assert_same_tensors, device, gpu, llama, on_host
from memory_cases import MIB, allocated_with_workspaces, attached, open_session, step
from registry import case, raises
from torch import nn

WIDTH = 1024


def large_model(layers=32):
    """4 MiB a layer, all different, and quick to make."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, "meta") for _ in range(layers)))
    for index, layer in enumerate(model):
        layer.weight = nn.Parameter(torch.eye(WIDTH).roll(index, 0))
    return model


@contextlib.contextmanager
def small_device():
    """Has no room for `large_model`. Yields a budget that it has room for."""
    budget_bytes = allocated_with_workspaces() + 40 * MIB
    gpu.empty_cache()
    whole_bytes = gpu.memory_reserved() + 104 * MIB
    gpu.set_per_process_memory_fraction(whole_bytes / gpu.mem_get_info()[1])
    try:
        yield budget_bytes
    finally:
        gpu.set_per_process_memory_fraction(1.0)


def folder_on_disk():
    return tempfile.TemporaryDirectory(dir=folders.swap_folders(None)[0])


@torch.no_grad()
def evaluate(model, place):
    return model(torch.arange(WIDTH, device=place).float()[None]).tolist()


@case()
def a_model_larger_than_the_device_can_be_moved_there():
    model = large_model()
    wanted = evaluate(model, "cpu")
    with small_device() as budget_bytes, open_session(budget_bytes) as session:
        model.to(device())
        assert gpu.memory_allocated() <= budget_bytes
        getattr(model, device().type)()
        assert session.report().device.to_device_bytes == 0
        assert evaluate(model, device()) == wanted
    assert not hasattr(nn.Module._apply, "__wrapped__")


@case(False, True)
def moving_a_model_pages_its_gradients_too(by_swapping):
    model = large_model()
    for weight in model.parameters():
        weight.grad = weight.detach() + 1
    with small_device() as budget_bytes, open_session(budget_bytes):
        torch.__future__.set_swap_module_params_on_conversion(by_swapping)
        try:
            model.to(device())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        assert gpu.memory_allocated() <= budget_bytes
        assert all(torch.equal(w.grad.cpu(), w.detach().cpu() + 1) for w in model.parameters())


@case()
def the_trainer_takes_a_model_larger_than_the_device():
    from ebbtide import hf
    from transformers import TrainingArguments

    class WithLoss(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    model = WithLoss(*large_model()).requires_grad_(False)
    model[-1].requires_grad_()
    before, data = on_host(model[-1].state_dict()), [{"x": torch.ones(WIDTH)}]
    with small_device() as budget, open_session(budget) as session, folder_on_disk() as folder:
        args = TrainingArguments(folder, max_steps=1, save_strategy="no", disable_tqdm=True)
        with contextlib.redirect_stdout(io.StringIO()):
            hf.Trainer(model, args, train_dataset=data, session=session).train()
        assert not torch.equal(model[-1].weight.cpu(), before["weight"])


@case("AdamW", "Adagrad")
def a_stock_optimizer_that_was_resumed_follows_its_model(name):
    def resume(session):
        model = large_model(2)
        earlier = getattr(torch.optim, name)(model.parameters())
        model(torch.ones(4, WIDTH)).sum().backward()
        earlier.step()
        earlier.zero_grad()
        optimizer = getattr(torch.optim, name)(
            (model if session else model.to(device())).parameters()
        )
        optimizer.load_state_dict(earlier.state_dict())
        if session:
            session.attach(model, optimizer)
        step(model, optimizer, 4, WIDTH)
        return on_host(model.state_dict())

    wanted = resume(None)
    with open_session(allocated_with_workspaces() + 128 * MIB) as session:
        assert_same_tensors(resume(session), wanted)


@case()
def reading_and_loading_evicted_weights_passes_the_device_by():
    model = large_model(16)
    wanted = on_host(model.state_dict())
    with small_device() as budget, open_session(budget) as session, folder_on_disk() as folder:
        session.attach(model)
        weight = model[0].weight
        assert torch.equal(weight.cpu(), wanted["0.weight"])
        assert weight.cpu().requires_grad
        assert torch.equal(weight.t().detach().to("cpu"), wanted["0.weight"].t())
        assert torch.equal(weight.data[5:9].cpu(), wanted["0.weight"][5:9])
        torch.save(model.state_dict(), io.BytesIO())
        ebbtide.save(folder, model)
        version = weight._version
        ebbtide.load(folder, model)
        assert weight._version > version
        assert_same_tensors(on_host(model.state_dict()), wanted)
        assert session.report().device.to_device_bytes == 0
        weight.cpu().sum().backward()
        assert weight.grad.device == device()


@case()
def a_model_larger_than_the_device_is_usable_after_close():
    model = large_model().requires_grad_(False)
    model[-1].requires_grad_()
    with small_device() as budget_bytes, folder_on_disk() as folder:
        with open_session(budget_bytes) as session:
            _, optimizer = attached(session, model)
            step(model, optimizer, 4, WIDTH)
            wanted, output = on_host(model.state_dict()), evaluate(model, device())
        assert evaluate(model, device()) == output
        assert gpu.memory_allocated() <= budget_bytes
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        file.seek(0)
        assert_same_tensors(on_host(torch.load(file, map_location="cpu")), wanted)
        ebbtide.save(folder, model, optimizer)
        with open_session(budget_bytes) as session:
            session.attach(model, optimizer)
            assert evaluate(model, device()) == output
        assert_same_tensors(model.cpu().state_dict(), wanted)


def damage_swap_files(folder):
    for link in Path("/proc/self/fd").iterdir():  # the files have no names
        if Path(os.path.realpath(link)).parent == Path(folder).resolve():
            with link.open("r+b") as file:
                os.pwrite(file.fileno(), b"damaged!" * MIB, 0)
                os.fsync(file.fileno())


@case()
def a_load_repairs_damaged_weights():
    model = large_model(16)
    wanted = evaluate(model, "cpu")
    with folder_on_disk() as swap, folder_on_disk() as folder:
        budget_bytes = allocated_with_workspaces() + 24 * MIB
        with open_session(budget_bytes, path=swap, pinned_bytes=16 * MIB) as session:
            session.attach(model)
            ebbtide.save(folder, model)
            damage_swap_files(swap)
            with raises(ebbtide.StorageError, "damaged"):
                evaluate(model, device())
            ebbtide.load(folder, model)
            assert evaluate(model, device()) == wanted


@case()
def a_partly_loaded_model_is_refused_wherever_it_has_moved():
    model = large_model(16)
    with folder_on_disk() as folder:
        with open_session(allocated_with_workspaces() + 24 * MIB) as session:
            session.attach(model)
            ebbtide.save(folder, model)
            weights = list(model.parameters())
            with raises(OSError, "midway"), ebbtide._pager.recovery.overwriting(weights, weights):
                raise OSError("midway")
            evaluate(model, device())
            with raises(ebbtide.Error, "partly loaded"):
                ebbtide.save(folder, model[0])
        with raises(ebbtide.Error, "partly loaded"):
            ebbtide.save(folder, model[0])
        ebbtide.load(folder, model)
        ebbtide.save(folder, model)


@case()
def transformers_saves_without_holding_every_weight():
    from ebbtide import hf
    from safetensors.torch import load_file
    from transformers import TrainingArguments

    model = llama(tie_word_embeddings=True)
    wanted = on_host(model.state_dict())
    del wanted["lm_head.weight"]
    size_bytes = sum(weight.nbytes for weight in wanted.values())
    budget_bytes = gpu.memory_allocated() + size_bytes // 2
    with gpu_training.open_session(budget_bytes) as session, folder_on_disk() as folder:
        trainer = hf.Trainer(model, TrainingArguments(folder), session=session)
        for save in (trainer.save_model, model.save_pretrained):
            save(folder)
            assert_same_tensors(load_file(Path(folder, "model.safetensors")), wanted)
            assert session.report().device.to_device_bytes == 0
