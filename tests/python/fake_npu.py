"""A `torch_npu` with only what Ebbtide may use. test_vendors.py holds it against the real one."""

from types import SimpleNamespace

import torch

ND, FRACTAL_NZ = 2, 29

#: What `torch_npu._C` has, and its counterpart in `torch._C`.
EXTENSION = {
    "_npu_getCurrentRawStream": "_cuda_getCurrentRawStream",
    "_npu_memoryStats": "_cuda_memoryStats",
    "_npu_resetPeakMemoryStats": "_cuda_resetPeakMemoryStats",
    "_npu_getMemoryFraction": "_cuda_getMemoryFraction",
    "_npu_setMemoryFraction": "_cuda_setMemoryFraction",
    "_construct_storage_from_data_pointer": "_construct_storage_from_data_pointer",
}


def module(**replaced):
    functions = {name: getattr(torch._C, cuda, None) for name, cuda in EXTENSION.items()}
    assert replaced.keys() <= functions.keys()
    return SimpleNamespace(_C=SimpleNamespace(**functions | replaced), get_npu_format=lambda _: ND)
