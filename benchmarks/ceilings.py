"""What the machine can do at best: its memory read rate, and an ISA's multiply-add rate."""

import ctypes
import math
import subprocess
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import Calls, Timing, race
from tools import cpu_isas, native_build

_STEPS = 1_000_000
_MAX_COPIES = 32
_READ, _MULTIPLY_ADD = "read ceiling", "multiply-add ceiling"


def cache_bytes() -> int:
    """The size of the last-level caches together; 64 MiB where Linux does not tell."""
    caches = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index[23]"):
        if (cache / "size").exists():
            kib = int((cache / "size").read_text().strip().removesuffix("K"))
            caches[cache.name, (cache / "shared_cpu_list").read_text()] = kib << 10
    last = max((index for index, _ in caches), default=None)
    return sum(size for (index, _), size in caches.items() if index == last) or 64 << 20


def copies_for(nbytes: float) -> int:
    """How many copies of an operand to cycle through, so that each comes from memory."""
    return min(math.ceil(2 * cache_bytes() / nbytes), _MAX_COPIES)


def _compile(isa: str) -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp")
    flags = ["-O3", "-fopenmp", "-shared", "-fPIC", *cpu_isas.compiler_flags(native_build.CXX)[isa]]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/ceilings.so"
        subprocess.run([*native_build.CXX, *flags, str(source), "-o", library], check=True)
        return ctypes.CDLL(library)


class Ceilings:
    """Two more contenders for every race. The reader also empties the cache in each round."""

    def __init__(self, isa: str) -> None:
        self._library = _compile(isa)
        self._threads = torch.get_num_threads()
        self._buffer = torch.ones(6 * cache_bytes(), dtype=torch.uint8)
        address = ctypes.c_void_p(self._buffer.data_ptr())
        read = partial(
            self._library.read_memory, address, ctypes.c_int64(len(self._buffer)), self._threads
        )
        readers = {
            f"{streams} streams, {ahead} ahead": [partial(read, streams, ahead)]
            for streams in (1, 2, 4, 8)
            for ahead in (0, 1024)
        }
        timings = race(readers, 0.3)
        self._read = readers[min(timings, key=lambda name: timings[name].seconds)]

    def race(
        self, contenders: Mapping[str, Calls], seconds: float, activations: str
    ) -> tuple[dict[str, Timing], float, float | None]:
        """Gives the timings, the bytes read a second, and the multiply-adds a second.

        The last is None for int8 on an ISA that has no such instruction. For "bfloat16" it is the
        higher of FP32's rate and that of any instruction for pairs of BF16.
        """
        kinds = ["float", activations] if activations == "bfloat16" else [activations]
        ceilings: dict[str, Calls] = {_READ: self._read}
        counts = {}
        for kind in kinds:
            if (loop := getattr(self._library, f"multiply_add_{kind}", None)) is not None:
                loop.restype, name = ctypes.c_int64, f"{_MULTIPLY_ADD}, {kind}"
                ceilings[name] = [partial(loop, ctypes.c_int64(_STEPS), self._threads)]
                counts[name] = _STEPS * loop(ctypes.c_int64(1), self._threads)
        timings = race({**ceilings, **contenders}, seconds)
        read_rate = len(self._buffer) / timings.pop(_READ).seconds
        rates = [count / timings.pop(name).seconds for name, count in counts.items()]
        return timings, read_rate, max(rates, default=None)
