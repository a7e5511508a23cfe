"""Times `tq.linear` on a GPU beside cuBLAS, on the layers of Llama 8B and 70B."""

import torch

from benchmarks import cuda_timing
from benchmarks.cuda_timing import DTYPES, ROUNDS, Graph, Layer
from benchmarks.report import Report
from benchmarks.timing import check
from torchqkern._backends import cuda
from torchqkern.cli._check.measures import product_bound

DECODE_TOKENS = 8  # the most that the decode kernel takes


def measure(layer: Layer, tokens: int, dtypes: list[str], apart: bool) -> dict[str, float]:
    counter = torch.zeros(1, device="cuda")
    between = (lambda: counter.add_(1)) if apart else (lambda: None)
    graphs = {}
    for dtype in dtypes:
        x = torch.randn(tokens, layer.columns, device="cuda", dtype=DTYPES[dtype])
        expected = (x.double() @ layer.values.double().T).float()
        bound = product_bound(x.dtype, "float", x.device)
        # cuBLAS has its weights rounded to 16 bits as well.
        contenders = {
            dtype: (layer.ours(x), bound),
            f"cuBLAS {dtype}": (layer.cublas(x), 2 * bound),
            f"expanded {dtype}": (layer.expanded(x), 2 * bound),
        }
        for name, (calls, tolerance) in contenders.items():
            graphs[name] = Graph(calls, between)
            check(name, torch.as_tensor(graphs[name].result), expected, tolerance)
        grad = torch.randn_like(expected, dtype=x.dtype)
        backward = graphs[f"backward {dtype}"] = Graph(layer.backward(grad), between)
        check("backward", torch.as_tensor(backward.result), grad.float() @ layer.values, bound)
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
        columns |= {f"expanded {dtype} us": ".1f", f"backward {dtype} us": ".1f"}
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
            if options.dtypes[0] == "f32":
                plan = str(cuda.hooks().plans(0, *shape, 2 * tokens, "exact")[0])
            else:
                tiled = cuda.hooks().plans(0, *shape, tokens)[0]
                plan = "decode" if tokens <= DECODE_TOKENS else str(tiled)
            report.add({"layer": name, "M": tokens, "plan": plan, **figures, "of ceiling": share})
            torch.cuda.empty_cache()  # each graph has a memory pool of its own


if __name__ == "__main__":
    main()
