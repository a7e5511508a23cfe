"""Builds the shipped CUDA source for the CPU, and runs it on an imagined GPU. See machine.h."""

import ctypes
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from redirect import Redirect, copy_written, cuda_ops, device_ops, has_kernel, tensors_in
from simt.launches import Launch, TorchLaunches
from support import DTYPES, LARGEST_GUARDED, before_guard_page
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tools import native_build
from torchqkern._backends import cuda
from torchqkern._backends.cuda.hooks import Hooks

HERE = Path(__file__).parent
LEVELS = ["sm75", "sm80", "sm90", "sm90a"]


@dataclass(frozen=True)
class Card:
    level: str
    multiprocessors: int
    shared_kb: int
    memory_rate: int  # bytes a cycle


GPUS = {
    "T4": Card("sm75", 40, 64, 200),
    "A100": Card("sm80", 108, 163, 1400),
    "RTX4090": Card("sm80", 128, 99, 400),
    "RTX5090": Card("sm90", 170, 99, 750),
    "H100": Card("sm90a", 132, 227, 1700),
    "H200": Card("sm90a", 132, 227, 2400),
}


def build():
    flags = [f"-I{HERE / 'include'}", f"-I{HERE}", *native_build.CXX_FLAGS, "-O1", "-x", "c++"]
    flags += ["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-missing-field-initializers"]
    flags += ["-Wno-sign-compare"]  # threadIdx is unsigned
    flags += ["-U_FORTIFY_SOURCE"]  # which forbids _longjmp to another stack
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # a GPU faults too
    command = [*native_build.CXX, *flags]
    bindings = [*command, *native_build.torch_flags(), "-O0"]
    units = [
        unit
        for unit in native_build.cuda_units(bindings, command)
        if unit.source.name != "device.cu"
    ]
    units += [native_build.Unit(source, [*command, "-O3"]) for source in sorted(HERE.glob("*.cpp"))]
    library = native_build.Library("emulator", units, native_build.torch_link_flags())
    directory = native_build.ROOT / "build" / "simt"
    native_build.run_ninja([library], directory)
    return directory / "emulator.so"


def moved_with(tensor, move):
    """The same view of `move(memory)`, for the memory from its first entry to its last."""
    if tensor.numel() == 0:
        return move(tensor)
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return move(tensor.as_strided((span,), (1,))).as_strided(tensor.shape, tensor.stride())


def dtypes_of(level):
    return tuple(dtype for dtype in DTYPES if (level, dtype) != ("sm75", torch.bfloat16))


class Gpu(Hooks):
    """The CUDA ops, taking and giving CPU tensors. A subclass says how to `move` and to `run`."""

    def dtypes(self):
        return dtypes_of(self.level(0))

    def op(self, op, *args):
        moved = tree_map_only(torch.Tensor, lambda t: moved_with(t, self.move), args)
        result = self.run(op, *moved)
        copy_written(op, args, moved)
        return result

    @contextmanager
    def running(self):
        """Sends ops here, and has their Python side choose as it does for a GPU."""
        with Redirect(self.op), mock.patch.object(cuda, "runs", lambda tensor: True):
            yield

    def __getattr__(self, name):
        return partial(self.op, getattr(torch.ops.torchqkern, name).default)


class RealGpu(Gpu):
    def __init__(self):
        super().__init__(cuda.LIBRARY_PATH)

    def move(self, tensor):
        return tensor.cuda()

    def run(self, op, *args):
        def fetch(output):
            result = output.cpu()
            output.view(-1).view(torch.uint8).fill_(255)  # the next output may get this memory
            return result

        return tree_map_only(torch.Tensor, fetch, op(*args))


class Emulator(Gpu):
    """Every input and output ends at a guard page, and outputs start as NaN."""

    def __init__(self, path):
        self._schemas = torch.library.Library("simt", "DEF")
        for op in device_ops() | cuda_ops():
            self._schemas.define(str(op._schema).removeprefix("torchqkern::"))
        super().__init__(path)
        self._launches = None

    def use(self, gpu, seed=0, removed_site="", scratch_budget=1 << 29):
        spec = GPUS[gpu]
        sizes = spec.multiprocessors, spec.shared_kb << 10, spec.memory_rate
        index, level = list(GPUS).index(gpu), LEVELS.index(spec.level) + 1
        self.call("simt_configure", index, level, *sizes, seed, removed_site, scratch_budget)

    def sites(self):
        """The barriers, waits and fences reached since `use`, as "folder/file:line"."""
        return self.call("simt_sites").split()

    def move(self, tensor):
        return before_guard_page(tensor) if tensor.nbytes <= LARGEST_GUARDED else tensor

    @contextmanager
    def launches(self, ready=()):
        """Sends ops here, and gives a list that gets each Launch, those of torch's own ops too.

        A kernel that starts early must not touch a tensor of its call before it has waited, but for
        the arguments that `ready` names.
        """
        self._launches, self._ready = [], ready
        self.call("simt_watch_launches", 1)
        try:
            with TorchLaunches(self._launches.append), self.running():
                yield self._launches
        finally:
            self._launches = None
            self.call("simt_watch_launches", 0)

    def op(self, op, *args):
        if not has_kernel(f"simt::{op._opname}", "CPU"):
            return NotImplemented
        with _disable_current_modes():  # to move the tensors is no work of the op's
            return super().op(op, *args)

    def run(self, op, *args):
        own = getattr(torch.ops.simt, op._opname).default
        try:
            results = own(*args) if self._launches is None else self._run_watched(own, *args)
            return tree_map_only(torch.Tensor, torch.clone, results)
        finally:
            self.call("simt_free_all")

    def _run_watched(self, op, *args):
        def note(*of_torch):
            kinds = self.call("simt_launches").split()
            self._launches += [*(Launch(op._opname, kind) for kind in kinds), *of_torch]

        for formal, argument in zip(op._schema.arguments, args, strict=False):
            for tensor in tensors_in(argument) if formal.name not in self._ready else []:
                memory = tensor.untyped_storage()
                if tensor.numel() and memory.nbytes() <= LARGEST_GUARDED:
                    self.call("simt_add_input", ctypes.c_void_p(memory.data_ptr()), memory.nbytes())
        try:
            with TorchLaunches(note):  # the copies that a binding makes
                return op._op_dk(torch._C.DispatchKey.CPU, *args)
        finally:
            note()


@cache
def _emulator():
    """Or why it does not compile, so that this is tried once."""
    try:
        return Emulator(build())
    except SystemExit as failure:
        return f"the emulator: {failure}"


def emulated(card):
    """The process's one emulator, as this card."""
    if sys.platform != "linux":
        pytest.skip("the CUDA emulator needs Linux")
    if isinstance(emulator := _emulator(), str):
        pytest.fail(emulator)
    emulator.use(card)
    return emulator
