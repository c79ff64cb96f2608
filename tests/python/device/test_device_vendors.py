"""Training through AMD's and Ascend's classes and tables, with their drivers' fronts on the rig.

PyTorch is still the CUDA build, so this shows nothing of those vendors' allocators or kernels.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import ebbtide
import fake_npu
import pytest
import torch
from ebbtide._cli import doctor
from ebbtide._device import blocks, vendors
from gpu_training import assert_same, assert_same_as_plain, device, open_session, plain, train
from torch import nn

ROOT = Path(__file__).parents[3]
MAY_PIN = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) > (5, 10)


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    """Loaded under the names that the real libraries have, as PyTorch would have loaded those."""
    folder = tmp_path_factory.mktemp("fronts")

    def build(name, *inputs):
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-I{ROOT}/src", "-o"]
        subprocess.run([*command, folder / name, f"-Wl,-soname,{name}", *inputs], check=True)
        return ctypes.CDLL(folder / name)

    sources = *ROOT.glob("tests/c/driver/fronts/*.c"), ROOT / "tests/rig/behind_fronts.c"
    library = build("libascendcl.so", *sources)
    build("libc10_hip.so", "-Wl,--no-as-needed", folder / "libascendcl.so")
    return library


@pytest.fixture
def _through_a_front(fronts):
    calls = ctypes.c_int.in_dll(fronts, "front_calls")
    breach = ctypes.c_char_p.in_dll(fronts, "front_breach")
    calls.value, breach.value = 0, None
    yield
    assert calls.value > 0
    assert breach.value is None


@pytest.fixture
def amd(monkeypatch, _through_a_front):
    monkeypatch.setattr(vendors, "current", lambda: vendors.AMD)


@pytest.fixture(scope="module")
def own_stream():
    """As torch_npu's default stream is."""
    return torch.cuda.Stream()


@pytest.fixture
def ascend(monkeypatch, fronts, own_stream, _through_a_front):
    def raw_stream(index):
        stream = torch._C._cuda_getCurrentRawStream(index)
        fronts.front_submit(ctypes.c_void_p(stream))
        return stream

    torch_npu = fake_npu.module(_npu_getCurrentRawStream=raw_stream)
    vendor = vendors.Ascend()
    vendor.device_type = "cuda"
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    monkeypatch.setattr(vendors, "ASCEND", vendor)
    monkeypatch.setattr(torch.cuda, "set_device", lambda place: fronts.aclrtSetDevice(place.index))
    with torch.cuda.stream(own_stream):
        yield torch_npu
    torch.cuda.synchronize()


@pytest.mark.parametrize("mode", ["planned", "virtual", "host"])
@pytest.mark.parametrize("vendor", ["amd", "ascend"])
@pytest.mark.skipif(not MAY_PIN, reason="ACL pins nothing on this kernel")
def test_each_optimizer_mode_keeps_the_budget_and_the_bits(request, vendor, mode):
    request.getfixturevalue(vendor)
    policy = ebbtide.Policy(optimizer_mode=mode)
    if mode == "host":  # which rounds in its own way
        budget_bytes = int(0.4 * plain().peak_bytes)
        tight = train(device_memory=budget_bytes, policy=policy)
        assert_same(tight, train(device_memory="1GiB", policy=policy))
        assert tight.peak_bytes <= budget_bytes
        report = tight.report
    else:
        report = assert_same_as_plain(policy=policy)
    assert report.to_device_bytes > 0
    assert (report.optimizer_state.mapped_bytes > 0) == (mode == "virtual")


@pytest.mark.skipif(not MAY_PIN, reason="ACL pins nothing on this kernel")
def test_ascend_maps_no_state_that_has_to_be_copied(ascend):
    report = assert_same_as_plain(policy=ebbtide.Policy(optimizer_mode="virtual"), state_bits=8)
    assert report.optimizer_state.mapped_bytes == 0


def test_a_tensor_in_a_private_format_stays_and_is_not_updated(ascend):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device())
    ordinary, tiled = (layer.weight for layer in model)
    ascend.get_npu_format = lambda tensor: fake_npu.FRACTAL_NZ if tensor is tiled else fake_npu.ND
    with open_session("1GiB") as session:
        optimizer = ebbtide.AdamW(model.parameters())
        session.attach(model, optimizer)
        assert blocks.block_of(ordinary)
        assert not blocks.block_of(tiled)
        model(torch.ones(2, 64, device=device())).sum().backward()
        with pytest.raises(TypeError, match="plain storage format"):
            optimizer.step()


@pytest.mark.parametrize("vendor", ["amd", "ascend"])
def test_the_allocators_settings_are_left_alone(request, vendor):
    request.getfixturevalue(vendor)
    with open_session("1GiB"):
        assert not torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


@pytest.mark.parametrize(
    ("vendor", "expected"),
    [
        ("amd", {"HIP driver": "for HIP 7.1", "  cuda:1": "Mock GPU, 80 GiB"}),
        ("ascend", {"ACL driver": "found", "  cuda:0": "Stand-in, 80 GiB", "  cuda:1": "Stand-in"}),
    ],
)
@pytest.mark.skipif(not MAY_PIN, reason="ACL pins nothing on this kernel")
def test_the_doctor_names_what_it_finds(request, monkeypatch, vendor, expected):
    request.getfixturevalue(vendor)
    monkeypatch.setattr(doctor, "_LINK_PROBE_BYTES", 1 << 20)
    findings = dict(doctor._devices())
    assert findings.items() >= expected.items()
    assert "to pinned memory" in findings["  link"]


@pytest.mark.usefixtures("_through_a_front")
def test_the_doctor_finds_a_device_that_this_pytorch_is_not_for(monkeypatch):
    monkeypatch.setattr(vendors.NVIDIA, "library", "/nonexistent/libcuda.so.1")
    findings = list(doctor._devices())
    assert ("  npu:1", "Stand-in") in findings
    assert ("warning", "to use an Ascend NPU, install torch_npu") in findings
