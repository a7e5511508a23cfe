"""The back ends of the `backend` fixture: how each differs by design, and which cases it takes.

A test that takes `backend` works on CPU tensors, and its ops run on each back end in turn.

A fast back end takes every case. A slow one takes a set that reaches each of its code paths:

- `every_format` and `every_kv_format` give it all formats that it has. One test for each kernel
  takes them, so a new format is covered with no edit, at the cost of a few small calls.
- `swept_formats` and `swept_kv_formats` give it one format of each kind that its code tells apart.
  They are for sweeps of shapes, dtypes and options.
- `large` keeps a test from it, and `pick` and `combinations` shrink one.

Every instruction set also runs test/native/harness.cpp, which takes each format through the kernel
for each count of tokens: under the sanitizers, where SIMDe stands in for AVX-512, and under qemu.
"""

import itertools
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import arm_build
import metal_backend
import pytest
import remote
import torch
from simt import emulator
from support import DEVICES, DTYPE_NAMES, DTYPES, FORMATS, formats_on

from torchqkern._backends import cpu
from torchqkern._formats import ENCODED, KV


@dataclass(frozen=True)
class Backend:
    name: str
    running: Callable  # gives the context in which ops go to it
    kind: str = "cpu"  # the type of its device
    is_emulated: bool = False

    # How it differs by design.
    activations: tuple = ("float", "int8")
    dtypes: tuple = DTYPES
    bad_index: str = "error"  # or a device-side "assertion", or a "report" in its words
    rounds_attention: bool = False  # to a 16-bit query's type, for both products
    writes_the_bytes_of_quantize: bool = True
    flushes_subnormals: bool = False
    bits_depend_on_alignment: bool = False  # as those of torch's matmul do

    # What its sweeps take.
    is_slow: bool = False
    formats: tuple = FORMATS
    kv_formats: tuple = KV
    token_counts: tuple = (1, 2, 3, 4, 5, 7, 16, 37)
    query_dtypes: tuple = DTYPES  # those for which attention has code of its own

    def pick(self, full, small):
        return small if self.is_slow else full

    def combinations(self, *choices):
        """All of them, or if it is slow, the fewest that hold each choice."""
        if not self.is_slow:
            return itertools.product(*choices)
        return [[c[i % len(c)] for c in choices] for i in range(max(map(len, choices)))]

    def refusing(self, error, assertion):
        """Expects a bad index to raise with these words."""
        words = {"error": error, "assertion": f"assertion: {assertion}", "report": assertion}
        return pytest.raises((RuntimeError, IndexError), match=words[self.bad_index])


def _qemu(isa):
    return Backend(
        f"qemu_{isa}",
        partial(remote.running, isa),
        is_emulated=True,
        is_slow=True,
        formats=("q4_1", "q6_k", "fp6_e3m2"),  # with an offset, with short groups, and FPx
        kv_formats=("bf16", "q5_1"),
        token_counts=(1, 3, 5, 16, 37),
        query_dtypes=(torch.float32, torch.bfloat16),
    )


@contextmanager
def _on_gpu(make):
    with make().running():
        yield


def _cuda(card):
    real = Backend(
        "cuda",
        partial(_on_gpu, emulator.RealGpu),
        "cuda",
        formats=formats_on("cuda"),
        bad_index="assertion",
        rounds_attention=True,
        writes_the_bytes_of_quantize=False,
    )
    yield replace(
        real,
        name="cuda_emulated",
        running=partial(_on_gpu, partial(emulator.emulated, card)),
        is_emulated=True,
        dtypes=emulator.dtypes_of(emulator.GPUS[card].level),
        is_slow=True,
        formats=("q8_0", "q4_1", "q4_k", "fp6_e3m2"),  # plain, with an offset, with groups, FPx
        kv_formats=("f16", "bf16", "q4_1"),
        token_counts=(1, 9, 37),  # test/gpu forces each tiling
    )
    if "cuda" in DEVICES:
        yield replace(real, dtypes=emulator.RealGpu().dtypes())


def _metal():
    real = Backend(
        "metal",
        metal_backend.shaders,
        "mps",
        formats=formats_on("mps"),
        activations=("float",),
        bad_index="report",
        flushes_subnormals=True,
    )
    # A shader is compiled for each format, dtype and head size, which is most of the time.
    few = replace(
        real,
        is_slow=True,
        formats=("q4_k", "q6_k", "fp6_e3m2"),  # with an offset, with runs apart, a scale a row
        kv_formats=("bf16", "q4_1"),
        token_counts=(1, 6, 19, 37),
        query_dtypes=(torch.float32,),
    )
    yield real if metal_backend.ON_A_MAC else replace(few, name="metal_emulated", is_emulated=True)
    yield replace(
        few, name="metal_fallback", running=metal_backend.fallback, bits_depend_on_alignment=True
    )


def backends(card):
    """`card` is the GPU to emulate."""
    native = [Backend(isa, partial(cpu.using_cpu_isa, isa)) for isa in cpu.cpu_isas()]
    return [*native, *map(_qemu, arm_build.ISAS), *_cuda(card), *_metal()]


def only(condition):
    """Marks a test or a parameter for the back ends that meet the condition."""
    return pytest.mark.only.with_args(condition)


def _each(argument, values, attribute, name=str):
    """Gives each back end those of the values that it lists."""

    def case(value):
        mark = only(lambda backend: value in getattr(backend, attribute))
        return pytest.param(value, marks=mark, id=name(value))

    return pytest.mark.parametrize(argument, [case(value) for value in values])


swept_formats = _each("format", FORMATS, "formats")
swept_encoded_formats = _each("format", ENCODED, "formats")
swept_kv_formats = _each("format", KV, "kv_formats")
query_dtypes = _each("dtype", DTYPES, "query_dtypes", DTYPE_NAMES.get)
large = only(lambda backend: not backend.is_slow)
cpu_only = only(lambda backend: backend.kind == "cpu")
# An assertion on a real GPU ends the use of CUDA in its process.
with_bad_indices = only(lambda backend: backend.bad_index != "assertion" or backend.is_emulated)
# A GPU has no untouched pages that cost nothing, and qemu's server would be sent them all.
with_untouched_pages = only(
    lambda backend: not backend.is_emulated if backend.kind == "cpu" else backend.is_emulated
)
