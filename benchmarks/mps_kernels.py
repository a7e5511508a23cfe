"""Times linear, the experts and attention on an Apple GPU, beside torch in the same dtype."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F

import torchqkern as tq
from benchmarks.options import format_name, positive
from benchmarks.report import Report
from benchmarks.timing import Calls, Timing, check
from torchqkern._backends import mps
from torchqkern._backends.mps import trust

DEVICE = "mps"
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
LAYERS = [(4096, 4096), (14336, 4096), (4096, 14336)]
EXPERTS = 128, 768, 2048, 8  # Qwen3-30B-A3B's count, rows, columns and top_k
HEADS = 32, 16, 128  # Gemma 2 27B's query heads, KV heads and head size
PROMPT, CONTEXT = 2048, 8192
ROTATED_BYTES = 400 << 20  # well past the largest system cache
CALLS_IN_A_SAMPLE, ROUNDS = 16, 7
TOLERANCE = 2e-2  # torch rounds its operands to BF16


@dataclass
class Case:
    name: str
    ours: Calls
    torch: Calls
    read_bytes: int
    flop: int


def sample(calls: Calls) -> tuple[float, float]:
    """Seconds a call until the GPU has finished, and until Python has queued it."""
    count = max(len(calls), CALLS_IN_A_SAMPLE)
    torch.mps.synchronize()
    start = time.perf_counter()
    for i in range(count):
        calls[i % len(calls)]()
    queued = time.perf_counter()
    torch.mps.synchronize()
    return (time.perf_counter() - start) / count, (queued - start) / count


def copies(tensor: torch.Tensor) -> list[Any]:
    count = min(-(-ROTATED_BYTES // tensor.nbytes), 64)
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


def gaussian(format: str, *shape: int) -> tq.QuantTensor:
    slab = torch.randn(16, shape[-1]) / shape[-1] ** 0.5
    weight = tq.quantize(slab.repeat(*shape[:-2], shape[-2] // 16, 1), format)
    return cast(tq.QuantTensor, weight.to(DEVICE))


def linear(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[Case]:
    for format in args.formats:
        for rows, columns in LAYERS:
            weight = gaussian(format, rows, columns)
            quantized, floats = copies(weight), copies(weight.dequantize(dtype))
            for tokens in args.tokens:
                x = torch.randn(tokens, columns, device=DEVICE, dtype=dtype)
                yield Case(
                    f"linear {format} {rows}x{columns} M={tokens}",
                    [partial(tq.linear, x, w) for w in quantized],
                    [partial(F.linear, x, w) for w in floats],
                    weight.nbytes,
                    2 * tokens * rows * columns,
                )


def experts(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[Case]:
    """All experts are equal, so torch's contender is one dense product of as many FLOP."""
    count, rows, columns, top_k = EXPERTS
    for format in args.formats:
        weight = gaussian(format, count, rows, columns)
        dense = copies(cast(tq.QuantTensor, weight[0]).dequantize(dtype).repeat(top_k, 1))
        for tokens in args.tokens:
            x = torch.randn(tokens, columns, device=DEVICE, dtype=dtype)
            routes = torch.rand(CALLS_IN_A_SAMPLE, tokens, count).topk(top_k).indices
            yield Case(
                f"moe_matmul {format} M={tokens}",
                [partial(tq.moe_matmul, x, weight, ids.to(DEVICE)) for ids in routes],
                [partial(F.linear, x, w) for w in dense],
                weight.nbytes // count * len(routes[0].unique()),
                2 * tokens * top_k * rows * columns,
            )


def attention(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[Case]:
    heads, kv_heads, dim = HEADS
    for format in ("f16", "q8_0", "q4_0"):
        for queries, keys in [(1, CONTEXT), (PROMPT, PROMPT)]:
            rows = torch.randn(2, 1, kv_heads, keys, dim, device=DEVICE, dtype=dtype)
            query = torch.randn(1, heads, queries, dim, device=DEVICE, dtype=dtype)
            layout = 1, kv_heads, dim, format, format
            caches = [tq.KVCache(*layout, rotate=False, device=DEVICE) for _ in range(8)]
            for cache in caches:
                cache.append(*rows)
            held = caches[0].keys, caches[0].values
            floats = torch.stack(
                [
                    t.dequantize(dtype) if isinstance(t, tq.QuantTensor) else t.to(dtype)
                    for t in held
                ]
            )
            sdpa = partial(F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
            yield Case(
                f"attention {format} {queries}x{keys}",
                [partial(cache.attend, query) for cache in caches],
                [partial(sdpa, query, *pair) for pair in copies(floats)],
                sum(t.nbytes for t in held),
                2 * heads * dim * queries * (2 * keys - queries + 1),
            )


def measure(case: Case) -> dict[str, object]:
    ours, theirs = (torch.as_tensor(calls[0]()).flatten() for calls in (case.ours, case.torch))
    check(case.name, ours, theirs.float(), TOLERANCE)
    if faults := [f"{kernel} {fault}" for kernel, fault in trust.FAULTS.items() if fault]:
        raise SystemExit(f"the reference would be timed in place of {faults[0]}")
    rounds = [(*sample(case.ours), sample(case.torch)[0]) for _ in range(ROUNDS)]
    done, queued, peer = (Timing.of(samples) for samples in zip(*rounds, strict=True))
    return {
        "case": case.name.ljust(32),
        "us": 1e6 * done.seconds,
        "queue us": 1e6 * queued.seconds,
        "torch us": 1e6 * peer.seconds,
        "ratio": peer.seconds / done.seconds,
        "GB/s": case.read_bytes / done.seconds / 1e9,
        "TFLOP/s": case.flop / done.seconds / 1e12,
        "spread": max(done.spread, peer.spread),
    }


def main(argv: list[str] | None = None) -> None:
    drivers = {"linear": linear, "moe": experts, "attention": attention}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=drivers, default=list(drivers))
    parser.add_argument("--formats", nargs="+", type=format_name, default=["q4_k", "fp6_e3m2"])
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 4, 16, 64, 512])
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args(argv)
    if reason := mps.why_unavailable():
        raise SystemExit(f"this benchmark needs a Mac: {reason}")
    columns = {"case": "", "us": ".1f", "queue us": ".1f", "torch us": ".1f", "ratio": ".2f"}
    columns |= {"GB/s": ".0f", "TFLOP/s": ".2f", "spread": ".0%"}
    setting = {**mps.machine(), "torch": torch.__version__, "dtype": args.dtype}
    report = Report(setting, columns, args.json)
    for name in args.ops:
        for case in drivers[name](args, DTYPES[args.dtype]):
            report.add(measure(case))


if __name__ == "__main__":
    main()
