"""Sends the ops that a test calls on CPU tensors to their Metal kernels.

On a Mac they run on its GPU. Elsewhere the shaders run on the emulator of test/simt/metal.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torchqkern._backends.mps.ops import KERNELS

sys.path.insert(0, str(Path(__file__).parents[1] / "simt" / "metal"))

ON_A_MAC = torch.backends.mps.is_available()
emulated_only = pytest.mark.skipif(ON_A_MAC, reason="tests the emulator, which a Mac does not use")

ops = torch.ops.torchqkern

# One of each way to lay out a unit: adjacent runs, an offset, runs 64 apart, and a scale a row.
SOME_FORMATS = ["q8_0", "q4_k", "q6_k", "fp6_e3m2"]
some_formats = pytest.mark.parametrize("format", SOME_FORMATS)


def _on_gpu(tensor):
    """With the same strides and storage offset."""
    whole = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())
    return whole.to("mps").as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Metal(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "torchqkern" or op._opname == "quantize" or args[0].is_mps:
            return op(*args, **kwargs or {})
        if op._opname not in KERNELS:  # a backward pass, which calls other ops
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if not ON_A_MAC:
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.MPS), *args)
        moved = tree_map_only(torch.Tensor, _on_gpu, args)
        results = op(*moved)
        if op._schema.is_mutable:
            args[0].copy_(moved[0])
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
