"""Measures the speed and the error of tq.quantize beside ggml's quantizers."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import torchqkern as tq
from benchmarks import options
from benchmarks.ggml import Ggml
from benchmarks.report import Report
from benchmarks.timing import Calls, race
from torchqkern import _formats, reference

IN_FEATURES = 4096  # as in a 7B model
ERROR_ROWS = 256


def model_sample(name: str) -> torch.Tensor:
    """An equal share of each of a model's linear layers, cut into rows of IN_FEATURES."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layers = [m.weight.flatten() for m in model.modules() if isinstance(m, torch.nn.Linear)]
    share = IN_FEATURES * max(ERROR_ROWS // len(layers), 1)
    return torch.cat([w[:share] for w in layers if len(w) >= share]).view(-1, IN_FEATURES)


def error(weight: torch.Tensor, values: torch.Tensor) -> float:
    return float((values - weight).norm() / weight.norm())


def in_threads(pool: ThreadPoolExecutor, library: Ggml, weight: torch.Tensor, format: str) -> None:
    """Shares the rows among threads, as llama-quantize does."""
    list(pool.map(partial(library.quantize, format=format), weight.chunk(torch.get_num_threads())))


def row_for(
    format: str,
    samples: dict[str, torch.Tensor],
    libraries: dict[str, Ggml],
    args: argparse.Namespace,
) -> dict[str, object]:
    libraries = libraries if format in _formats.GGML else {}
    row: dict[str, object] = {"format": format}
    for kind, sample in samples.items():
        row[kind] = ours = error(sample, tq.quantize(sample, format).dequantize())
        for name, library in libraries.items():
            data, no_scales = library.quantize(sample, format), torch.empty(0)
            values = reference.dequantize(data, no_scales, format, IN_FEATURES, torch.float32)
            row[f"{kind}/{name}"] = ours / error(sample, values)

    weight = 0.02 * torch.randn(args.rows, IN_FEATURES)
    with ThreadPoolExecutor(args.threads) as pool:
        contenders: dict[str, Calls] = {"ours": [partial(tq.quantize, weight, format)]}
        for name, library in libraries.items():
            contenders[name] = [partial(in_threads, pool, library, weight, format)]
        timings = race(contenders, args.seconds)
    timing = timings.pop("ours")
    row |= {"Mweights/s": weight.numel() / timing.seconds / 1e6, "spread": timing.spread}
    return row | {f"vs {name}": peer.seconds / timing.seconds for name, peer in timings.items()}


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    encoded = [format for format in _formats.GGML if format in _formats.ENCODED]
    parser.add_argument("--formats", nargs="+", type=options.format_name, default=encoded)
    parser.add_argument("--rows", type=options.positive, default=1024, help="of the timed weight")
    parser.add_argument("--model", help="also measure the error on this transformers model")
    options.add_libraries(parser)
    options.add_race(parser, seconds=0.3)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        libraries = options.libraries(args)
        samples = {
            "normal": 0.02 * torch.randn(ERROR_ROWS, IN_FEATURES),
            "student3": 0.02 * torch.distributions.StudentT(3.0).sample((ERROR_ROWS, IN_FEATURES)),
        }
        if args.model:
            samples["model"] = model_sample(args.model)
        columns = {"format": "", "Mweights/s": ".0f", "spread": ".0%"}
        columns |= {f"vs {name}": ".2f" for name in libraries}
        for kind in samples:
            columns |= {kind: ".4f"} | {f"{kind}/{name}": ".3f" for name in libraries}
        report = Report(setting | {"weight": f"{args.rows}x{IN_FEATURES}"}, columns, args.json)
        for format in args.formats:
            report.add(row_for(format, samples, libraries, args))


if __name__ == "__main__":
    main()
