"""Times softcapped attention in every KV format, as a multiple of its time with a BF16 cache."""

import itertools

import torch

from benchmarks import options
from benchmarks.attention_case import LENGTHS, Case, Heads
from benchmarks.report import Report
from benchmarks.timing import race
from torchqkern import _formats

HEADS = 16, 8


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--phases", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--head-dims", nargs="+", type=options.positive, default=[64, 96, 128, 256])
    options.add_race(parser, seconds=1.0)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        columns = {"phase": "", "head_dim": "d", "bf16 ms": ".2f"}
        report = Report(setting, columns | dict.fromkeys(_formats.KV, ".2f"), args.json)
        for phase, dim in itertools.product(args.phases, args.head_dims):
            cases = {f: Case(Heads(*HEADS, dim), phase, f, torch.bfloat16) for f in _formats.KV}
            timings = race({format: case.ours() for format, case in cases.items()}, args.seconds)
            base = timings["bf16"].seconds
            ratios = {format: timing.seconds / base for format, timing in timings.items()}
            report.add({"phase": phase, "head_dim": dim, "bf16 ms": 1e3 * base} | ratios)


if __name__ == "__main__":
    main()
