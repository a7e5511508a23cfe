"""Times tq.moe_ffn on a GPU beside cuBLAS in BF16, which is given its tokens sorted by expert."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torchqkern as tq
from benchmarks import cuda_timing
from benchmarks.cuda_timing import ROUNDS, Graph
from benchmarks.moe import MODELS, TOKENS, Experts
from benchmarks.report import Report
from benchmarks.timing import check
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import lookup
from torchqkern._weights.tensor import from_canonical

COLUMNS = {"model": "", "tokens": "d", "us": ".1f", "cuBLAS us": ".1f", "ratio": ".2f"}
COLUMNS |= {"of ceiling": ".0%", "spread": ".0%"}
_SLAB_ROWS = 256


def stack(format: str, count: int, rows: int, columns: int) -> tq.QuantTensor:
    """Each expert repeats a Gaussian slab of its own."""
    spec, repeats = lookup(format), rows // _SLAB_ROWS
    slabs = torch.randn(count, _SLAB_ROWS, columns) / columns**0.5
    data, scales = sample_canonical(slabs, spec.name)
    parts = data.cuda().repeat(1, repeats, 1), scales.repeat(1, repeats)
    return from_canonical(*parts, spec, columns, torch.bfloat16, parts[0].device)


def cublas(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, router: Tensor
) -> Callable[[], Tensor]:
    """A loop over the experts in use. Finding their tokens takes a sync, and is not timed."""
    groups = [(e, *torch.where(ids == e)) for e in ids.unique().tolist()]

    def run() -> Tensor:
        y = torch.zeros_like(x)
        for expert, tokens, choices in groups:
            gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
            y.index_add_(
                0, tokens, F.linear(F.silu(gate) * up, down[expert]) * router[tokens, choices, None]
            )
        return y

    return run


def measure(
    experts: Experts, weights: list[tq.QuantTensor], tokens: int, ceilings: cuda_timing.Ceilings
) -> dict[str, float]:
    x = torch.randn(tokens, experts.hidden, device="cuda", dtype=torch.bfloat16)
    router = torch.randn(tokens, experts.top_k).softmax(-1).to(x)
    routings = [
        ids.cuda() for ids in islice(cycle(experts.routings(tokens)), 16 if tokens == 1 else 2)
    ]
    floats = [weight.dequantize() for weight in weights]
    graphs = {
        "ours": Graph(
            [partial(tq.moe_ffn, x, weights[0], weights[1], ids, router) for ids in routings]
        ),
        "cuBLAS": Graph([cublas(x, floats[0], floats[1], ids, router) for ids in routings]),
    }
    check(
        "ours",
        torch.as_tensor(graphs["ours"].result),
        torch.as_tensor(graphs["cuBLAS"].result).float(),
        2e-2,
    )
    times = cuda_timing.race(graphs, ROUNDS)
    ours, peer = times["ours"].seconds, times["cuBLAS"].seconds
    nbytes = sum(weight.nbytes for weight in weights) * len(routings[0].unique()) // experts.count
    flop = 6 * tokens * experts.top_k * experts.hidden * experts.intermediate
    figures = {"us": 1e6 * ours, "cuBLAS us": 1e6 * peer, "ratio": peer / ours}
    return figures | {
        "of ceiling": ceilings.floor(nbytes, flop) / ours,
        "spread": max(time.spread for time in times.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="q4_k")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    ceilings = cuda_timing.Ceilings.measure()
    report = Report(cuda_timing.setting(options.format) | ceilings.setting(), COLUMNS, options.json)
    for model in options.models:
        experts = MODELS[model]
        shapes = (2 * experts.intermediate, experts.hidden), (experts.hidden, experts.intermediate)
        weights = [stack(options.format, experts.count, *shape) for shape in shapes]
        for tokens in options.tokens:
            report.add(
                {"model": model, "tokens": tokens, **measure(experts, weights, tokens, ceilings)}
            )
            torch.cuda.empty_cache()  # each graph has a memory pool of its own


if __name__ == "__main__":
    main()
