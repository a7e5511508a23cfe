"""The CUDA kernels behind one interface, emulated or on a real GPU."""

import pytest
import torch
from simt import emulator as simt
from support import DEVICES

from torchqkern import _cuda

ops = torch.ops.torchqkern


class RealGpu:
    """Takes and gives CPU tensors, as the emulator does."""

    def __getattr__(self, name):
        return getattr(_cuda.hooks(), name)

    def pack(self, data, format, columns):
        return ops.pack(data.cuda(), format, columns)

    def unpack(self, packed, format, rows, columns):
        return ops.unpack(packed, format, rows, columns).cpu()

    def dequantize(self, packed, scales, format, rows, columns, dtype):
        return ops.dequantize(packed, scales.cuda(), format, rows, columns, dtype).cpu()

    def linear(self, x, packed, scales, bias, format):
        bias = None if bias is None else bias.cuda()
        y = ops.linear(x.cuda(), packed, scales.cuda(), bias, format, len(scales), x.shape[-1])
        result = y.cpu()
        y.fill_(torch.nan)  # the next output may get this memory
        return result


@pytest.fixture(scope="session")
def emulator():
    try:
        return simt.Emulator(simt.build())
    except SystemExit as failure:
        pytest.fail(f"the emulator: {failure}")


@pytest.fixture(params=["emulated"] + ["real"] * ("cuda" in DEVICES))
def gpu(request):
    """An emulated H100, which has every kernel, and this machine's GPU."""
    if request.param == "real":
        return RealGpu()
    emulator = request.getfixturevalue("emulator")
    emulator.use("H100")
    return emulator
