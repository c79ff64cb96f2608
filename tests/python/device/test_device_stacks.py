"""What others do with a model that is paged on a device."""

import gc

import ebbtide
import pytest
import torch
import torch.distributed as dist
from gpu_cases import trained
from gpu_training import (
    assert_same_as_plain,
    assert_same_tensors,
    llama,
    loss_of,
    on_host,
    one_pass,
    open_session,
    plain,
    small_model,
)
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def replicated():
    return DistributedDataParallel(small_model().cuda())


def accumulating(model):
    with model.no_sync():
        one_pass(model)
    return one_pass(model)


def test_ddp(one_rank):
    report = assert_same_as_plain(replicated, accumulating, share=0.6, steps=2)
    assert report.gradients.to_host_bytes > 0


def test_fsdp_is_refused(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (1,)))
    with open_session(1 << 20) as session, pytest.raises(ebbtide.Error, match="FSDP"):
        session.attach(model)


def test_save_pretrained(tmp_path):
    with trained(llama) as (_, model, _):
        model.save_pretrained(tmp_path)
        assert_same_tensors(load_file(tmp_path / "model.safetensors"), on_host(model.state_dict()))


def with_lora():
    from peft import LoraConfig, get_peft_model

    model = llama()
    model.gradient_checkpointing_enable()
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1))


def test_lora_with_checkpointing():
    report = assert_same_as_plain(with_lora, share=0.85, steps=2)
    assert report.parameters.to_host_bytes > 0


def test_accelerate_with_mixed_precision_and_accumulation():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def run(device_memory):
        accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
        with open_session(device_memory) as session:
            torch.manual_seed(0)
            model = small_model()
            optimizer = ebbtide.AdamW(model.parameters())
            if session:
                session.attach(model, optimizer)
            model, optimizer = accelerator.prepare(model, optimizer)
            for _ in range(4):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
            assert not session or session.report().device.to_host_bytes > 0
            weights = on_host(model.state_dict())
        accelerator.free_memory()
        return weights

    try:
        wanted = run(None)
        gc.collect()
        assert_same_tensors(run(int(0.5 * plain().peak_bytes)), wanted)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
