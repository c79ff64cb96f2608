"""The choice of a vendor, and what Ascend's class takes torch_npu to have. No device is needed."""

import ast
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import ebbtide
import fake_npu
import pytest
import torch
from ebbtide._cli import doctor
from ebbtide._device import vendors

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "ebbtide"


@pytest.fixture(scope="module")
def wheel():
    for path in ROOT.glob("build/torch-npu-*/*.whl"):
        with zipfile.ZipFile(path) as opened:
            yield opened
        return
    pytest.skip("`make test-vendors` has not downloaded torch-npu")


def text_of(wheel, name):
    return wheel.read(f"torch_npu/{name}").decode()


@pytest.mark.parametrize(
    ("hip", "has_npu", "words"),
    [
        (None, False, "needs an NVIDIA GPU: no CUDA driver: /missing/CUDA"),
        ("7.1.25424", False, "needs an AMD GPU: no HIP driver: /missing/HIP"),
        (None, True, "needs an Ascend NPU: no ACL driver: /missing/ACL"),
    ],
)
def test_the_build_of_pytorch_chooses_the_driver(monkeypatch, hip, has_npu, words):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(doctor, "_devices_of_others", lambda _: ())
    for vendor in vendors.ALL:
        monkeypatch.setattr(vendor, "library", f"/missing/{vendor.back_end}")
    if has_npu:
        monkeypatch.setitem(sys.modules, "torch_npu", fake_npu.module())
        monkeypatch.setattr(vendors.Ascend, "module", SimpleNamespace(set_device=lambda _: None))
        monkeypatch.setattr(vendors.Ascend, "current_device", lambda _: None)
    with pytest.raises(ebbtide.Error, match=words):
        ebbtide.Session("80%", device_memory="1GiB")
    back_end = words.rpartition("/")[2]
    assert dict(doctor._devices())[f"{back_end} driver"].startswith(f"none (no {back_end} driver")


@pytest.mark.parametrize("name", vendors.Ascend.REFUSED_SETTINGS)
def test_a_queue_that_cannot_be_emptied_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ebbtide.Error, match=f"unset {name}"):
        vendors.Ascend().devices()


def test_a_queue_that_has_failed_is_not_taken_for_the_default_stream(monkeypatch):
    broken = fake_npu.module(_npu_getCurrentRawStream=lambda _: 0)
    monkeypatch.setitem(sys.modules, "torch_npu", broken)
    with pytest.raises(ebbtide.Error, match="could not hand"):
        vendors.Ascend().stream(torch.device("cpu", 0))


def test_only_the_vendors_classes_name_a_kind_of_device():
    naming = re.compile(r"""torch\.(cuda|npu)\b|\.is_(cuda|npu)\b|\.(cuda|npu)\(|"(cuda|npu)[":]""")
    found = {path.name for path in PACKAGE.rglob("*.py") if naming.search(path.read_text())}
    assert found == {"vendors.py", "torch_private.py"}


def test_torch_npus_library_has_the_functions_and_settings(wheel):
    library = wheel.read("torch_npu/lib/libtorch_npu.so")
    names = [*fake_npu.EXTENSION, *vendors.Ascend.REFUSED_SETTINGS]
    assert [name for name in names if f"{name}\0".encode() not in library] == []
    assert b"\0libascendcl.so\0" in library


def test_torch_npu_has_all_that_is_asked_of_a_device_module(wheel):
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("tests/gpu/*.py"), *ROOT.glob("bench/gpu_*.py")]
    asking = re.compile(r"(?:(?:vendor|current\(\))\.module|\bgpu)\.(\w+)")
    asked = {name for path in files for name in asking.findall(path.read_text())}
    asked |= set(re.findall(r"self\.module\.(\w+)", Path(vendors.__file__).read_text()))
    (public,) = (
        ast.literal_eval(node.value)
        for node in ast.parse(text_of(wheel, "npu/__init__.py")).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    assert {"set_device", "is_current_stream_capturing", "mem_get_info"} <= asked
    assert asked - set(public) == {"memory"}  # a submodule, for a case that is NVIDIA's alone


def test_torch_npu_has_the_operators_and_the_formats(wheel):
    operators = text_of(wheel, "csrc/aten/npu_native_functions_by_codegen.yaml")
    for name in ("_fused_adamw_", "_foreach_norm.Scalar", "_foreach_mul.Scalar", "_foreach_copy_"):
        assert f"- func: {name}(" in operators
    formats = text_of(wheel, "npu/_format.py")
    assert "torch_npu.get_npu_format" in formats
    numbers = dict(re.findall(r"^    (\w+) = (\d+)$", formats, re.MULTILINE))
    plain = tuple(int(numbers[name]) for name in ("NCHW", "ND", "NCDHW"))
    assert plain == vendors.Ascend.PLAIN_FORMATS
    assert (int(numbers["ND"]), int(numbers["FRACTAL_NZ"])) == (fake_npu.ND, fake_npu.FRACTAL_NZ)
