"""The lists that tests are parametrized over, and the helpers that they share."""

import contextlib
import ctypes
import io
import mmap
import os
import socket
import subprocess
import sys

import pytest
import torch

import torchqkern as tq
from torchqkern import reference
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import ENCODED, FPX, GGML, KV, KV_DTYPES, lookup, random_canonical
from torchqkern._weights.tensor import from_canonical
from torchqkern.cli._check import error_bound, relative_error

FORMATS = GGML + FPX
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPE_NAMES = dict(zip(DTYPES, ["f32", "bf16", "f16"], strict=True))
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()

every_format = pytest.mark.parametrize("format", FORMATS)
every_encoded_format = pytest.mark.parametrize("format", ENCODED)
# For behaviour that does not depend on the kernel: one format without scales, and one with.
both_kinds = pytest.mark.parametrize("format", ["q4_0", "fp6_e3m2"])
every_kv_format = pytest.mark.parametrize("format", KV)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=DTYPE_NAMES.get)
both_modes = pytest.mark.parametrize("activations", ["float", "int8"])
needs_cuda = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a CUDA device")

_LIBC = ctypes.CDLL(None)
LARGEST_GUARDED = 64 << 20  # the emulators use a larger tensor where it lies


def formats_on(kind, formats=FORMATS):
    """Those that have kernels on this type of device."""
    return tuple(format for format in formats if kind in lookup(format).backends)


def sample_weight(weight, format):
    """`weight` quantized or, for a format with no encoder, random bits of its shape."""
    spec = lookup(format)
    parts = sample_canonical(weight, spec.name)
    return from_canonical(*parts, spec, weight.shape[-1], weight.dtype, weight.device)


def random_weight(format, *shape, device="cpu", dtype=torch.float32):
    """A QuantTensor of random bits, and its values in float64 as the reference decodes them."""
    data, scales = random_canonical(format, *shape)
    weight = from_canonical(data, scales, lookup(format), shape[-1], dtype, torch.device(device))
    return weight, reference.dequantize(data, scales, format, shape[-1], torch.float64).to(device)


def ragged_width(format, least):
    """The first that the format fits."""
    return least + -least % lookup(format).block


def quant_linear(format, device="cpu", in_features=64, out_features=40, **options):
    linear = torch.nn.Linear(in_features, out_features, device=device, **options)
    if lookup(format).name not in ENCODED:
        return tq.nn.QuantLinear(sample_weight(linear.weight.detach(), format), linear.bias)
    return tq.nn.QuantLinear.from_linear(linear, format)


def canonical(weight):
    """(data, scales, format), as the reference takes a weight."""
    return weight._canonical(), weight._scales, weight.format


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_near(actual, expected, activations="float", slack=1):
    """Within the documented bound on the relative L2 error, for `actual`'s dtype."""
    assert actual.shape == expected.shape
    error, bound = relative_error(actual, expected), slack * error_bound(actual.dtype, activations)
    assert error <= bound, f"relative error {error:.2e} > {bound:.2e}"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def error_of(function, *args, **kwargs):
    """The error that the call raises, as text for a snapshot."""
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return f"{caught.type.__name__}: {caught.value}"


def torchrun(*arguments):
    """What two processes print, which meet on the loopback interface. Both must succeed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([os.path.dirname(tq.__path__[0]), *sys.path])
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def before_guard_page(tensor):
    """A copy of `tensor` whose last byte is followed by a page that faults when touched."""
    if tensor.numel() == 0:
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages, start = mmap.mmap(-1, size + mmap.PAGESIZE), size - tensor.nbytes
    memory = torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=tensor.nbytes)
    guard = ctypes.c_void_p(memory.data_ptr() + tensor.nbytes)
    assert _LIBC.mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def untouched(size):
    """Bytes of which only the pages that get used are ever resident."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(size))


def dense_attention(query, key, value, visible=None, scale=None, softcap=None, sinks=None):
    """Attention by its definition, in float64; it shares no code with the package."""
    key, value = (
        (x.dequantize(torch.float64) if isinstance(x, tq.QuantTensor) else x.double())
        .repeat_interleave(query.shape[-3] // x.shape[-3], -3)
        for x in (key, value)
    )  # fmt: skip
    logits = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    if visible is not None:
        is_bool = visible.dtype == torch.bool
        logits = logits.masked_fill(~visible, -torch.inf) if is_bool else logits + visible
    top = logits.detach().amax(-1, keepdim=True).clamp_min(0)
    weights = (logits - top).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks.double()[:, None, None] - top).exp()
    return weights / torch.where(total == 0, 1, total) @ value


def band(queries, keys, window=None, newest=True):
    """The causal mask of queries that are the newest positions, or else the first."""
    diagonal = keys - queries if newest else 0
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(diagonal)
    return visible if window is None else visible.triu(diagonal - window + 1)


def stored(x, format):
    """x as a key or value in a KV format."""
    return x.to(KV_DTYPES[format]) if format in KV_DTYPES else tq.quantize(x, format)
