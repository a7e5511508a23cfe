"""Times a GPU's possible plans beside the planner's choice, and fits its constants to them."""

import torch

from benchmarks import cuda_timing, plan_model
from benchmarks.cuda_timing import Graph, Layer
from benchmarks.report import Report
from benchmarks.timing import check
from torchqkern._backends import cuda
from torchqkern._backends.cuda.hooks import MatmulPlan

COLUMNS = {"layer": "", "M": "d", "cuBLAS us": ".1f", "chosen": "", "chosen us": ".1f"}
COLUMNS |= {"best": "", "best us": ".1f", "lost": ".0%"}


def is_plausible(plan: MatmulPlan, tokens: int, rows: int) -> bool:
    """Leaves out tiles far from the token count, and splits on a GPU that is already full."""
    blocks = -(-tokens // plan.tokens) * -(-rows // plan.rows) * plan.splits
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    fits = min(tokens, 128) <= 2 * plan.tokens <= 4 * max(tokens, 8)
    return fits and (plan.splits == 1 or blocks <= 5 * multiprocessors)


def main() -> None:
    parser = cuda_timing.parser(__doc__)
    parser.set_defaults(tokens=[16, 32, 64, 128, 512, 2048])  # fewer take the decode kernel
    options = parser.parse_args()
    report = Report(cuda_timing.setting(options.format), COLUMNS, options.json)
    hooks = cuda.hooks()
    for name in options.layers:
        layer = Layer(name, options.format)
        for tokens in options.tokens:
            x = torch.randn(tokens, layer.columns, device="cuda", dtype=torch.float16)
            expected = x.float() @ layer.values.T
            job = layer.weight.format, layer.rows, layer.columns, tokens
            chosen, plans = hooks.plans(0, *job)
            times = {}
            for plan in plans:
                if plan == chosen or is_plausible(plan, tokens, layer.rows):
                    with hooks.forcing(plan):
                        graph = Graph(layer.ours(x))
                    check(str(plan), torch.as_tensor(graph.result), expected, 1e-3)
                    times[plan] = 1e6 * min(graph.seconds(), graph.seconds())
            best = min(times, key=times.__getitem__)
            report.add(
                {
                    "layer": name,
                    "M": tokens,
                    "cuBLAS us": 1e6 * Graph(layer.cublas(x)).seconds(),
                    "chosen": str(chosen),
                    "chosen us": times[chosen],
                    "best": str(best),
                    "best us": times[best],
                    "lost": times[chosen] / times[best] - 1,
                    "job": job,
                    "plans": [[plan.tiling, plan.splits, us] for plan, us in times.items()],
                }
            )
            torch.cuda.empty_cache()  # each graph has a memory pool of its own

    fitted = plan_model.fit(hooks, report.rows)
    for name, costs in [("built in", hooks.costs()), ("fitted", fitted)]:
        lost = plan_model.losses(hooks, report.rows, costs)
        print(
            f"\n{name}: loses {sum(lost) / len(lost):.1%} on average, and {max(lost):.1%} at most"
        )
        print(", ".join(f"{key} {value:.3g}" for key, value in costs.items()))


if __name__ == "__main__":
    main()
