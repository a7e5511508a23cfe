"""Times tq.moe_matmul beside ggml's mul_mat_id, and against the machine's ceilings."""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

import torchqkern as tq
from benchmarks import options, product
from benchmarks.ceilings import Ceilings
from benchmarks.ggml import Ggml
from benchmarks.report import Report
from benchmarks.timing import Calls, check
from benchmarks.weights import RandomWeight
from torchqkern import _formats


@dataclass(frozen=True)
class Experts:
    hidden: int
    intermediate: int
    count: int
    top_k: int

    def routings(self, tokens: int) -> list[torch.Tensor]:
        """Uniformly random ids (tokens, top_k). One token gets several, with no expert shared."""
        if tokens == 1:
            return list(torch.randperm(self.count).view(-1, 1, self.top_k))
        return [torch.rand(tokens, self.count).topk(self.top_k).indices]


MODELS = {"mixtral": Experts(4096, 14336, 8, 2), "qwen3": Experts(2048, 768, 128, 8)}
TOKENS = [1, 8, 512]


def rows_for(
    format: str,
    experts: Experts,
    projection: str,
    args: argparse.Namespace,
    libraries: dict[str, Ggml],
    ceilings: Ceilings,
) -> Iterator[dict[str, object]]:
    """`up` multiplies one row a token by each of its experts, `down` a row for each expert."""
    sizes, inputs = (experts.intermediate, experts.hidden), 1
    if projection == "down":
        sizes, inputs = (experts.hidden, experts.intermediate), experts.top_k
    weight = RandomWeight((experts.count, *sizes), format)
    ours = weight.quantized(torch.float32)
    activations = "int8" if weight.is_ggml else "float"

    with ExitStack() as held:
        layouts = {
            f"{name}/{layout}": (library, tensor)
            for name, library in (libraries.items() if weight.is_ggml else ())
            for layout, (tensor,) in library.layouts(held, weight.ggml_bytes(), format, 1).items()
        }
        for tokens in args.tokens:
            x, routings = torch.randn(tokens, inputs, sizes[1]), experts.routings(tokens)
            expected = weight.product(x, routings[0])
            calls = [partial(tq.moe_matmul, x.squeeze(1), ours, ids) for ids in routings]
            check(product.OURS, calls[0](), expected, product.TOLERANCE)
            contenders: dict[str, Calls] = {product.OURS: calls}
            with ExitStack() as scope:
                for name, (library, tensor) in layouts.items():
                    products = library.products(scope, x, [(tensor, ids) for ids in routings])
                    check(
                        name, products[0].result(expected.shape), expected, product.PEER_TOLERANCE
                    )
                    contenders[name] = products
                bytes_read = ours.nbytes / experts.count * len(routings[0].unique())
                work = bytes_read, expected.numel() * sizes[1]
                row = product.measure(contenders, ceilings, args.seconds, activations, *work)
            yield {"tokens": tokens} | row


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--formats", nargs="+", type=options.format_name, default=_formats.GGML)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--projections", nargs="+", choices=["up", "down"], default=["up", "down"])
    parser.add_argument("--tokens", nargs="+", type=options.positive, default=TOKENS)
    options.add_libraries(parser)
    options.add_race(parser, seconds=0.3)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        libraries, ceilings = options.libraries(args), Ceilings(args.isa)
        columns = {"format": "", "model": "", "projection": "", "tokens": "d"}
        report = Report(setting, columns | product.columns(libraries), args.json)
        for format, model, side in itertools.product(args.formats, args.models, args.projections):
            for row in rows_for(format, MODELS[model], side, args, libraries, ceilings):
                report.add({"format": format, "model": model, "projection": side} | row)


if __name__ == "__main__":
    main()
