"""Fixtures for the back ends. A test that takes one runs on each that this machine has."""

import contextlib

import hypothesis
import pytest
import torch
from support import BACKENDS, DEVICES

from torchqkern._backends import cpu

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """The CPU on its best instruction set, and CUDA."""
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=cpu.cpu_isas())
def isa(request):
    with cpu.using_cpu_isa(request.param):
        yield request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each CPU instruction set in turn, and CUDA; gives the device to put tensors on."""
    on_cuda = request.param == "cuda"
    with contextlib.nullcontext() if on_cuda else cpu.using_cpu_isa(request.param):
        yield torch.empty(0, device="cuda" if on_cuda else "cpu").device
