"""What others do with a model that is paged on a device."""

import ebbtide
import pytest
import torch.distributed as dist
from gpu_cases import trained
from gpu_training import (
    assert_same_as_plain,
    assert_same_tensors,
    llama,
    on_host,
    one_pass,
    open_session,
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
