"""Times `tq.linear` on a GPU beside cuBLAS, on the layers of Llama 8B and 70B."""

import torch

from benchmarks import cuda_timing
from benchmarks.cuda_timing import DTYPES, ROUNDS, Graph, Layer
from benchmarks.report import Report
from benchmarks.timing import check
from torchqkern._backends import cuda
from torchqkern.cli._check import error_bound


def measure(layer: Layer, tokens: int, dtypes: list[str], apart: bool) -> dict[str, float]:
    counter = torch.zeros(1, device="cuda")
    between = (lambda: counter.add_(1)) if apart else (lambda: None)
    graphs = {}
    for dtype in dtypes:
        x = torch.randn(tokens, layer.columns, device="cuda", dtype=DTYPES[dtype])
        expected = (x.double() @ layer.values.double().T).float()
        bound = error_bound(x.dtype, "float")
        # cuBLAS has its weights rounded to 16 bits as well.
        contenders = {
            dtype: (layer.ours(x), bound),
            f"cuBLAS {dtype}": (layer.cublas(x), 2 * bound),
        }
        for name, (calls, tolerance) in contenders.items():
            graphs[name] = Graph(calls, between)
            check(name, torch.as_tensor(graphs[name].result), expected, tolerance)
    times = cuda_timing.race(graphs, ROUNDS)
    row = {f"{name} us": 1e6 * time.seconds for name, time in times.items()}
    row |= {f"{dtype} ratio": row[f"cuBLAS {dtype} us"] / row[f"{dtype} us"] for dtype in dtypes}
    return row | {"spread": max(time.spread for time in times.values())}


def main() -> None:
    parser = cuda_timing.parser(__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["f16", "bf16"])
    parser.add_argument(
        "--apart",
        action="store_true",
        help="put a tiny torch kernel after each call, so that two calls cannot overlap",
    )
    options = parser.parse_args()
    ceilings = cuda_timing.Ceilings.measure()
    setting = cuda_timing.setting(options.format) | ceilings.setting()
    columns = {"layer": "", "M": "d", "plan": ""}
    for dtype in options.dtypes:
        columns |= {f"{dtype} us": ".1f", f"cuBLAS {dtype} us": ".1f", f"{dtype} ratio": ".2f"}
    columns |= {"of ceiling": ".0%", "spread": ".0%"}
    report = Report(setting | {"apart": options.apart}, columns, options.json)

    for name in options.layers:
        layer = Layer(name, options.format)
        shape = layer.weight.format, layer.rows, layer.columns
        for tokens in options.tokens:
            figures = measure(layer, tokens, options.dtypes, options.apart)
            flop = 2 * tokens * layer.rows * layer.columns
            floor_us = 1e6 * ceilings.floor(layer.weight.nbytes, flop)
            share = floor_us / figures[f"{options.dtypes[0]} us"]
            plan = cuda.hooks().plans(0, *shape, tokens)[0] if options.dtypes != ["f32"] else "fp32"
            report.add(
                {"layer": name, "M": tokens, "plan": str(plan), **figures, "of ceiling": share}
            )
            torch.cuda.empty_cache()  # each graph has a memory pool of its own


if __name__ == "__main__":
    main()
