"""Layers, weights and CUDA-graph timing for the GPU benchmarks."""

import argparse
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F

import torchqkern as tq
from benchmarks.timing import Calls, Timing

# (out_features, in_features) of the projections, with Q, K and V fused.
LAYERS = {
    "8B qkv": (6144, 4096),
    "8B out": (4096, 4096),
    "8B up": (14336, 4096),
    "8B down": (4096, 14336),
    "70B qkv": (10240, 8192),
    "70B out": (8192, 8192),
    "70B up": (28672, 8192),
    "70B down": (8192, 28672),
}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
ROUNDS = 9
_SLAB_ROWS = 256


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--format", default="fp6")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 16, 32, 128, 512, 2048])
    parser.add_argument("--json", type=Path, help="where to write every figure")
    return parser


def setting(format: str) -> dict[str, object]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "format": format}


def copies_for(nbytes: int) -> int:
    """Enough that one has left L2 before it is read again."""
    return max(4, -(-5 * torch.cuda.get_device_properties(0).L2_cache_size // nbytes))


class Layer:
    """A Gaussian weight, in many copies."""

    def __init__(self, name: str, format: str) -> None:
        self.rows, self.columns = LAYERS[name]
        slab = torch.randn(_SLAB_ROWS, self.columns) / self.columns**0.5
        weight = tq.quantize(slab.repeat(self.rows // _SLAB_ROWS, 1), format)
        self.weight = cast(tq.QuantTensor, weight.cuda())
        self.values = self.weight.dequantize(torch.float32)
        self.copies = [deepcopy(self.weight) for _ in range(copies_for(self.weight.nbytes))]
        self._float_copies: dict[torch.dtype, list[torch.Tensor]] = {}

    def ours(self, x: torch.Tensor) -> Calls:
        return [partial(tq.linear, x, weight) for weight in self.copies]

    def expanded(self, x: torch.Tensor) -> Calls:
        """Dequantizes the weight in each call, and gives it to cuBLAS."""
        return [partial(lambda w: F.linear(x, w.dequantize(x.dtype)), w) for w in self.copies]

    def backward(self, grad: torch.Tensor) -> Calls:
        op = torch.ops.torchqkern._linear_backward
        return [partial(op, grad, w._packed, w._scales, *w._description, None) for w in self.copies]

    def cublas(self, x: torch.Tensor) -> Calls:
        if x.dtype not in self._float_copies:
            self._float_copies[x.dtype] = [self.values.to(x.dtype, copy=True) for _ in self.copies]
        return [partial(F.linear, x, weight) for weight in self._float_copies[x.dtype]]


class Graph:
    """The calls, captured once in order. `between` is queued after each."""

    _stream: torch.cuda.Stream | None = None

    def __init__(self, calls: Calls, between: Callable[[], object] = lambda: None) -> None:
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls  # which own what the graph reads
        Graph._stream = Graph._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(Graph._stream):
            calls[0]()  # loads the kernel and, for cuBLAS, allocates this stream's workspace
            self._graph.capture_begin()
            for call in calls:
                self.result = call()
                between()
            self._graph.capture_end()
        torch.cuda.synchronize()
        self._graph.replay()

    def seconds(self) -> float:
        """For one call. The first replay keeps the GPU busy while the timed one is queued."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(self._calls)


def race(graphs: Mapping[str, Graph], rounds: int) -> dict[str, Timing]:
    """Alternates the contenders, so that all meet the same clock and temperature."""
    samples = [{name: graph.seconds() for name, graph in graphs.items()} for _ in range(rounds)]
    return {name: Timing.of([sample[name] for sample in samples]) for name in graphs}


@dataclass(frozen=True)
class Ceilings:
    read_rate: float  # bytes a second, in a large sum
    flop_rate: float  # in a large FP16 product

    @classmethod
    def measure(cls) -> "Ceilings":
        data = torch.randn(1 << 28, device="cuda")
        a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.float16)
        times = race(
            {"read": Graph([data.sum] * 4), "multiply": Graph([lambda: a @ b.T] * 2)}, ROUNDS
        )
        return cls(data.nbytes / times["read"].seconds, 2 * 8192**3 / times["multiply"].seconds)

    def setting(self) -> dict[str, object]:
        return {
            "read GB/s": round(self.read_rate / 1e9),
            "FP16 TFLOP/s": round(self.flop_rate / 1e12),
        }

    def floor(self, nbytes: int, flop: int) -> float:
        """The least seconds that so much work can take."""
        return max(nbytes / self.read_rate, flop / self.flop_rate)
