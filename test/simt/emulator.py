"""Builds the shipped CUDA source for the CPU, and runs it on an imagined GPU. See machine.h."""

import ctypes
import fcntl
from dataclasses import dataclass
from pathlib import Path

import torch
from support import before_guard_page

from tools import native_build
from torchqkern._cuda_hooks import Hooks
from torchqkern._formats import lookup

HERE = Path(__file__).parent
LEVELS = ["sm75", "sm80", "sm90", "sm90a"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]  # in the order of tq::DType


@dataclass(frozen=True)
class Gpu:
    level: str
    multiprocessors: int
    shared_kb: int
    memory_rate: int  # bytes a cycle


GPUS = {
    "T4": Gpu("sm75", 40, 64, 200),
    "A100": Gpu("sm80", 108, 163, 1400),
    "RTX4090": Gpu("sm80", 128, 99, 400),
    "RTX5090": Gpu("sm90", 170, 99, 750),
    "H100": Gpu("sm90a", 132, 227, 1700),
}


def build():
    flags = [f"-I{HERE / 'include'}", f"-I{HERE}", *native_build.CXX_FLAGS, "-O1", "-x", "c++"]
    flags += ["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-missing-field-initializers"]
    flags += ["-U_FORTIFY_SOURCE"]  # which forbids _longjmp to another stack
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # a GPU faults too
    command = [*native_build.CXX, *flags]
    units = [
        unit
        for unit in native_build.cuda_units(command, command)
        if unit.source.name not in ("bindings.cpp", "device.cu")
    ]
    units += [native_build.Unit(source, [*command, "-O2"]) for source in sorted(HERE.glob("*.cpp"))]
    directory = native_build.ROOT / "build" / "simt"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:  # for pytest's workers
        fcntl.flock(lock, fcntl.LOCK_EX)
        native_build.run_ninja([native_build.Library("emulator", units, [])], directory)
    return directory / "emulator.so"


def _output(*shape, dtype):
    """Full of NaN, and ending at a guard page."""
    poison = torch.full((*shape, dtype.itemsize), 255, dtype=torch.uint8)
    return _guarded(poison.view(dtype).view(shape))


def _guarded(tensor):
    return tensor if tensor is None or tensor.numel() == 0 else before_guard_page(tensor)


class Emulator(Hooks):
    """The CUDA ops, on CPU tensors."""

    def use(self, gpu, seed=0, removed_site=""):
        spec = GPUS[gpu]
        sizes = spec.multiprocessors, spec.shared_kb << 10, spec.memory_rate
        index, level = list(GPUS).index(gpu), LEVELS.index(spec.level) + 1
        self.call("simt_configure", index, level, *sizes, seed, removed_site)

    def sites(self):
        """The barriers, waits and fences reached since `use`, as "file:line"."""
        return self.call("simt_sites").split()

    def pack(self, data, format, columns):
        *stack, rows, _ = data.shape
        tiles = -(-rows // 16), -(-columns // 64)
        packed = _output(*stack, *tiles, 128 * lookup(format).block_bits, dtype=torch.uint8)
        matrices = data.shape[:-2].numel()
        self.call("simt_pack", format, matrices, rows, columns, _guarded(data), packed)
        return packed

    def unpack(self, packed, format, rows, columns):
        stack = packed.shape[:-3]
        data = _output(*stack, rows, lookup(format).row_bytes(columns), dtype=torch.uint8)
        self.call("simt_unpack", format, stack.numel(), rows, columns, packed, data)
        return data

    def dequantize(self, packed, scales, format, rows, columns, dtype):
        stack = packed.shape[:-3]
        weight = _output(*stack, rows, columns, dtype=dtype)
        tensors = packed, _guarded(scales), DTYPES.index(dtype), weight
        self.call("simt_dequantize", format, stack.numel(), rows, columns, *tensors)
        return weight

    def linear(self, x, packed, scales, bias, format):
        (tokens, columns), rows = x.shape, len(scales)
        y = _output(tokens, rows, dtype=x.dtype)
        scratch = []

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
        def allocate(size):
            scratch.append(_output(-(-size // 16) * 16, dtype=torch.uint8))
            return scratch[0].data_ptr()

        tensors = packed, _guarded(scales), _guarded(bias), _guarded(x), y
        dtype = DTYPES.index(x.dtype)
        self.call("simt_linear", format, rows, columns, tokens, dtype, *tensors, allocate)
        return y
