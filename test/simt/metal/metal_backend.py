"""Runs ops on Metal: on the GPU of a Mac, and elsewhere on metal_emulator.py."""

import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import metal_emulator
import pytest
import torch
from redirect import Redirect, copy_written, has_kernel
from torch.utils._pytree import tree_map_only

from torchqkern._backends.mps import trust

ON_A_MAC = torch.backends.mps.is_available()
emulated_only = pytest.mark.skipif(ON_A_MAC, reason="tests the emulator, which a Mac does not use")


def _on_gpu(tensor):
    """With the same strides and storage offset."""
    whole = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())
    return whole.to("mps").as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run(op, *args):
    if not has_kernel(op.name(), "MPS"):
        return NotImplemented
    if not ON_A_MAC:
        results = op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.MPS), *args)
        metal_emulator.synchronize()
        return results
    moved = tree_map_only(torch.Tensor, _on_gpu, args)
    results = op(*moved)
    copy_written(op, args, moved)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def compiler():
    """Within it, torch.mps.compile_shader works."""
    if ON_A_MAC:
        return nullcontext()
    if sys.platform != "linux" or metal_emulator.CLANG is None:
        pytest.skip("needs a Metal device, or Linux and clang++ to emulate one")
    return patch.object(torch.mps, "compile_shader", metal_emulator.compile_shader)


@contextmanager
def _new_memory_is_nan():
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextmanager
def shaders():
    """No kernel may give way to the reference."""
    with compiler(), Redirect(run), _new_memory_is_nan(), warnings.catch_warnings():
        warnings.filterwarnings("error", trust.WARNING)
        yield
    faults = {kernel: fault for kernel, fault in trust.FAULTS.items() if fault}
    for kernel in faults:
        del trust.FAULTS[kernel]  # so that the next test to need it fails too
    assert not faults


@contextmanager
def fallback():
    """Every kernel has given way."""
    switched_off = defaultdict(lambda: "is switched off")
    with patch.object(trust, "FAULTS", switched_off), Redirect(run), _new_memory_is_nan():
        yield
