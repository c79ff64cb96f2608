"""The rig itself, without Ebbtide."""

import copy
import ctypes
import threading

import pytest
import torch
from gpu_training import small_model, tokens


def test_training_matches_the_cpu():
    model, batch, losses = small_model(), tokens(), []
    for twin, given in ((copy.deepcopy(model), batch.cpu()), (model.cuda(), batch)):
        optimizer = torch.optim.AdamW(twin.parameters())
        for _ in range(3):
            loss = twin(given)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)


def test_backward_has_its_own_thread():
    threads, x = [], torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]


def test_a_missing_wait_gives_wrong_bits():
    source, side = torch.ones(1000).pin_memory(), torch.cuda.Stream()
    target = torch.zeros(1000, device="cuda")
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    assert target.sum().item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert target.sum().item() == 1000


def test_dropout_follows_the_cuda_seed():
    ones, masks, cpu_state = torch.ones(99, device="cuda"), [], torch.get_rng_state()
    for _ in range(2):
        torch.cuda.manual_seed(1)
        masks += [torch.dropout(ones, 0.5, True).tolist() for _ in range(2)]
    assert masks[0] == masks[2] != masks[1]
    assert torch.equal(cpu_state, torch.get_rng_state())


def test_devices_cannot_be_mixed():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_the_device_can_run_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1], device="cuda")


def test_freed_ranges_of_addresses_are_used_again():
    driver, size_bytes = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(100 << 30)
    addresses, zero = [ctypes.c_uint64(), ctypes.c_uint64()], ctypes.c_uint64()
    for address in addresses:
        driver.cuMemAddressReserve(ctypes.byref(address), size_bytes, zero, zero, zero)
        driver.cuMemAddressFree(address, size_bytes)
    assert addresses[0].value == addresses[1].value
