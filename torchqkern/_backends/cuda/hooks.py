"""The private entry points of csrc/cuda/hooks.cpp, in the CUDA library or in the emulator."""

import atexit
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from torchqkern._backends.cpu import host_ffn

USES = ("forward", "exact", "backward")  # see csrc/cuda/linear/tilings.h


@dataclass(frozen=True)
class MatmulPlan:
    """How one matmul runs: a block computes `tokens` x `rows`, over 1/`splits` of K."""

    tiling: int
    splits: int
    engine: str
    tokens: int
    rows: int

    def __str__(self) -> str:
        return f"{self.engine} {self.tokens}x{self.rows}/{self.splits}"


@dataclass(frozen=True)
class AttentionPlan:
    """A block takes `rows` queries of up to `dim`, over 1/`splits` of the keys, `keys` a step."""

    tiling: int
    splits: int
    engine: str
    dim: int
    rows: int
    keys: int

    def __str__(self) -> str:
        return f"{self.engine} {self.rows}x{self.keys}/{self.splits}"


class Hooks:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.tq_cuda_use_host_ffn(host_ffn())
        atexit.register(self._library.tq_cuda_stop_releasing)

    def call(self, name: str, *arguments: object) -> str:
        """Calls a function that gives text, which begins with "!" if it is an error."""

        def convert(argument: object) -> object:
            if isinstance(argument, Tensor):
                return ctypes.c_void_p(argument.data_ptr())
            return argument.encode() if isinstance(argument, str) else argument

        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        text: str = function(*map(convert, arguments)).decode()
        if text.startswith("!"):
            raise RuntimeError(text[1:])
        return text

    def level(self, index: int) -> str:
        """The instructions in the code that runs on a device: sm75, sm80, sm90 or sm90a."""
        return self.call("tq_cuda_level", index)

    def plans(
        self, index: int, format: str, rows: int, columns: int, tokens: int, use: str = "forward"
    ) -> tuple[MatmulPlan, list[MatmulPlan]]:
        """The planner's choice of a tiled kernel, and every plan that the device can run."""
        sizes = (columns, rows) if use == "backward" else (rows, columns)
        job = format, USES.index(use), *sizes, tokens
        lines = self.call("tq_cuda_plans", index, *job).splitlines()
        chosen, *possible = (
            MatmulPlan(int(words[0]), int(words[1]), words[2], int(words[3]), int(words[4]))
            for words in map(str.split, lines)
        )
        return chosen, possible

    def costs(self) -> dict[str, float]:
        """The constants of the planner's model."""
        lines = map(str.split, self.call("tq_cuda_costs").splitlines())
        return {name: float(value) for name, value in lines}

    def estimate(
        self, index: int, job: tuple[str, int, int, int], plan: tuple[int, int], costs: list[float]
    ) -> float:
        """The cycles of (tiling, splits) on (format, rows, columns, tokens), by such a model."""
        constants = (ctypes.c_double * len(costs))(*costs)
        return float(self.call("tq_cuda_estimate", index, *job, *plan, constants))

    def attention_plans(self) -> tuple[AttentionPlan, list[AttentionPlan]]:
        """That of this thread's last attention, and one for each kernel."""
        last, *every = (
            AttentionPlan(int(words[0]), int(words[1]), words[2], *map(int, words[3:]))
            for words in map(str.split, self.call("tq_cuda_attention_plans").splitlines())
        )
        return last, every

    @contextmanager
    def forcing(self, plan: MatmulPlan | AttentionPlan) -> Iterator[None]:
        """Makes this thread's matmuls on tensor cores, or its attention, use `plan`."""
        name = (
            "tq_cuda_force_plan" if isinstance(plan, MatmulPlan) else "tq_cuda_force_attention_plan"
        )
        force = getattr(self._library, name)
        force(plan.tiling, plan.splits)
        try:
            yield
        finally:
            force(-1, 0)

    def probe(self, index: int, stream: int, name: str, words: Tensor, output: Tensor) -> bool:
        """Runs one primitive, unless the device lacks it."""
        handle = ctypes.c_void_p(stream)
        return self.call("tq_cuda_probe", index, handle, name, words, output) == "ran"
