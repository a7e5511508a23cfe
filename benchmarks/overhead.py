"""Times a call on a tiny weight, through QuantLinear and through nn.Linear."""

import copy
from functools import partial

import torch

import torchqkern as tq
from benchmarks import options
from benchmarks.report import Report
from benchmarks.timing import check, race

IN_FEATURES, OUT_FEATURES = 256, 16
REPEATS = 100  # calls between two looks at the clock


def _repeat(layer: torch.nn.Module, x: torch.Tensor) -> None:
    for _ in range(REPEATS):
        layer(x)


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument(
        "--formats", nargs="+", type=options.format_name, default=["q4_0", "q4_k", "fp6_e3m2"]
    )
    options.add_race(parser, seconds=0.3)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        columns = {"format": "", "dtype": "", "QuantLinear us": ".2f", "nn.Linear us": ".2f"}
        report = Report(setting, columns | {"spread": ".0%", "cost ratio": ".2f"}, args.json)
        for format in args.formats:
            for dtype in ("float32", "bfloat16"):
                dense = torch.nn.Linear(IN_FEATURES, OUT_FEATURES, dtype=getattr(torch, dtype))
                quantized = tq.nn.QuantLinear.from_linear(copy.deepcopy(dense), format)
                dense.weight.copy_(quantized.weight.dequantize())
                x = torch.randn(1, IN_FEATURES, dtype=dense.weight.dtype)
                check("QuantLinear", quantized(x), dense(x).float(), 3e-2)
                layers = {"QuantLinear": quantized, "nn.Linear": dense}
                times = race({k: [partial(_repeat, v, x)] for k, v in layers.items()}, args.seconds)
                report.add(
                    {
                        "format": format,
                        "dtype": dtype,
                        **{f"{name} us": 1e6 * t.seconds / REPEATS for name, t in times.items()},
                        "spread": times["QuantLinear"].spread,
                        "cost ratio": times["QuantLinear"].seconds / times["nn.Linear"].seconds,
                    }
                )


if __name__ == "__main__":
    main()
