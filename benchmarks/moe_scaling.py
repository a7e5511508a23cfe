"""Shows how the time and the scratch memory of tq.moe_ffn grow with the prompt. Needs glibc."""

from functools import partial

import torch
import torch.nn.functional as F

import torchqkern as tq
from benchmarks import options
from benchmarks.memory import ScratchMeter
from benchmarks.moe import MODELS, Experts
from benchmarks.report import Report
from benchmarks.timing import check, race
from benchmarks.weights import RandomWeight

CHECKED_TOKENS = 64


def rows_for(
    format: str, experts: Experts, token_counts: list[int], seconds: float
) -> list[dict[str, object]]:
    gate_up = RandomWeight((experts.count, 2 * experts.intermediate, experts.hidden), format)
    down = RandomWeight((experts.count, experts.hidden, experts.intermediate), format)
    weights = gate_up.quantized(torch.float32), down.quantized(torch.float32)
    longest = max(*token_counts, 2)
    x, (ids,) = torch.randn(longest, experts.hidden), experts.routings(longest)
    shares = torch.rand(ids.shape).softmax(-1)
    calls = {n: partial(tq.moe_ffn, x[:n], *weights, ids[:n], shares[:n]) for n in token_counts}

    meter = ScratchMeter()
    scratch = {n: meter.peak(calls[n]) for n in sorted(calls)}
    for n, call in calls.items():
        last = slice(max(n - CHECKED_TOKENS, 0), n)
        gate, up = gate_up.product(x[last, None], ids[last]).chunk(2, -1)
        expected = (down.product(F.silu(gate) * up, ids[last]) * shares[last, :, None]).sum(1)
        check("moe_ffn", call()[last], expected, 4e-2)
    timings = race({str(n): [call] for n, call in calls.items()}, seconds)
    return [
        {
            "tokens": n,
            "ms": 1e3 * timing.seconds,
            "spread": timing.spread,
            "us/token": 1e6 * timing.seconds / n,
            "scratch MB": scratch[n] / 1e6,
        }
        for n, timing in zip(calls, timings.values(), strict=True)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--format", type=options.format_name, default="q4_k")
    parser.add_argument("--model", choices=MODELS, default="qwen3")
    parser.add_argument("--tokens", nargs="+", type=options.positive, default=[512, 2048, 5120])
    options.add_race(parser, seconds=1.0)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        columns = {"tokens": "d", "ms": ".1f", "spread": ".0%", "us/token": ".0f"}
        setting |= {"format": args.format, "model": args.model}
        report = Report(setting, columns | {"scratch MB": ".1f"}, args.json)
        for row in rows_for(args.format, MODELS[args.model], args.tokens, args.seconds):
            report.add(row)


if __name__ == "__main__":
    main()
