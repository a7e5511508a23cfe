"""Every test here runs its ops on Metal; see metal_support.py."""

import sys
import warnings

import pytest
import torch
from metal_support import ON_A_MAC, Metal

from torchqkern._mps import trust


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
def metal(compiler):
    """New memory is full of NaN, and no kernel may give way to the reference."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with Metal(), warnings.catch_warnings():
            warnings.filterwarnings("error", trust.WARNING)
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        faults = [kernel for kernel, fault in trust.FAULTS.items() if fault]
        for kernel in faults:
            del trust.FAULTS[kernel]
    assert not faults
