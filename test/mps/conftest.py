"""Fixtures that send a test's ops to Metal; see metal_support.py."""

import sys
import warnings
from collections import defaultdict

import pytest
import torch
from metal_support import ON_A_MAC, Metal

from torchqkern._backends.mps import trust


@pytest.fixture
def compiler(monkeypatch):
    """Makes torch.mps.compile_shader work."""
    if ON_A_MAC:
        return
    import metal_emulator

    if sys.platform != "linux" or metal_emulator.CLANG is None:
        pytest.skip("needs a Metal device, or Linux and clang++ to emulate one")
    monkeypatch.setattr(torch.mps, "compile_shader", metal_emulator.compile_shader)


@pytest.fixture
def shaders(compiler):
    """No kernel may give way to the reference."""
    with Metal(), warnings.catch_warnings():
        warnings.filterwarnings("error", trust.WARNING)
        yield
    faults = {kernel: fault for kernel, fault in trust.FAULTS.items() if fault}
    for kernel in faults:
        del trust.FAULTS[kernel]  # so that the next test to need it fails too
    assert not faults


@pytest.fixture
def fallback(monkeypatch):
    """Every kernel has given way."""
    monkeypatch.setattr(trust, "FAULTS", defaultdict(lambda: "is switched off"))
    with Metal():
        yield


@pytest.fixture(params=["shaders", "fallback"])
def metal(request):
    """Each of the two in turn, with new memory full of NaN."""
    request.getfixturevalue(request.param)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
