"""Builds the shipped CUDA source for the CPU, and runs it on an imagined GPU. See machine.h."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from support import before_guard_page
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tools import native_build
from torchqkern._backends.cuda.hooks import Hooks

HERE = Path(__file__).parent
LEVELS = ["sm75", "sm80", "sm90", "sm90a"]
OPS = ["pack", "unpack", "dequantize", "embedding", "linear", "moe_matmul", "moe_ffn", "attention"]
OPS += ["paged_attention", "kv_write", "kv_write_slots", "kv_read", "hadamard"]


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
}


def build():
    flags = [f"-I{HERE / 'include'}", f"-I{HERE}", *native_build.CXX_FLAGS, "-O1", "-x", "c++"]
    flags += ["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-missing-field-initializers"]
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


class Gpu(Hooks):
    """The CUDA ops, taking and giving CPU tensors. A subclass says how to `move` and to `run`."""

    def op(self, name, *args):
        moved = tree_map_only(torch.Tensor, lambda t: moved_with(t, self.move), args)
        result = self.run(name, *moved)
        if name.startswith("kv_write"):
            args[0].copy_(moved[0])
        return result

    def __getattr__(self, name):
        if name not in OPS:
            raise AttributeError(name)
        return partial(self.op, name)


class Redirect(TorchDispatchMode):
    """Within it, torchqkern's ops on CPU tensors go to the CUDA bindings and kernels of `gpu`."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:  # a QuantTensor first becomes plain tensors
            return NotImplemented
        name = func.overloadpacket.__name__
        if func.namespace != "torchqkern" or name not in OPS:
            return func(*args, **kwargs or {})
        return self.gpu.op(name, *args)


class Emulator(Gpu):
    """Every input and output ends at a guard page, and outputs start as NaN."""

    def __init__(self, path):
        self._schemas = torch.library.Library("simt", "DEF")
        for name in OPS:
            schema = getattr(torch.ops.torchqkern, name).default._schema
            self._schemas.define(str(schema).removeprefix("torchqkern::"))
        super().__init__(path)

    def use(self, gpu, seed=0, removed_site="", scratch_budget=1 << 29):
        spec = GPUS[gpu]
        sizes = spec.multiprocessors, spec.shared_kb << 10, spec.memory_rate
        index, level = list(GPUS).index(gpu), LEVELS.index(spec.level) + 1
        self.call("simt_configure", index, level, *sizes, seed, removed_site, scratch_budget)

    def sites(self):
        """The barriers, waits and fences reached since `use`, as "folder/file:line"."""
        return self.call("simt_sites").split()

    def move(self, tensor):
        return before_guard_page(tensor) if tensor.numel() else tensor

    def run(self, name, *args):
        try:
            return tree_map_only(torch.Tensor, torch.clone, getattr(torch.ops.simt, name)(*args))
        finally:
            self.call("simt_free_all")
