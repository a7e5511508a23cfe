"""Times tq.moe_matmul and tq.moe_ffn beside ggml, and against the machine's ceilings."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

import torchqkern as tq
from benchmarks import options, product
from benchmarks.ceilings import Ceilings
from benchmarks.ggml import Ggml, Product
from benchmarks.report import Report
from benchmarks.timing import Calls, check
from benchmarks.weights import RandomWeight
from torchqkern import _formats

Routings = list[torch.Tensor]


@dataclass(frozen=True)
class Experts:
    hidden: int
    intermediate: int
    count: int
    top_k: int

    def routings(self, tokens: int) -> Routings:
        """Uniformly random ids (tokens, top_k). One token gets several, with no expert shared."""
        if tokens == 1:
            return list(torch.randperm(self.count).view(-1, 1, self.top_k))
        return [torch.rand(tokens, self.count).topk(self.top_k).indices]


MODELS = {"mixtral": Experts(4096, 14336, 8, 2), "qwen3": Experts(2048, 768, 128, 8)}
TOKENS = [1, 8, 512]


class Projection:
    """`up` multiplies one row a token by each of its experts, `down` a row for each expert."""

    slack = 1

    def __init__(self, format: str, experts: Experts, side: str) -> None:
        sizes = (experts.intermediate, experts.hidden)
        self.rows_a_token = experts.top_k if side == "down" else 1
        self.shape = (experts.count, *(sizes[::-1] if side == "down" else sizes))
        self.weights = [RandomWeight(self.shape, format)]
        self.quantized = [self.weights[0].quantized(torch.float32)]

    def inputs(self, tokens: int) -> torch.Tensor:
        return torch.randn(tokens, self.rows_a_token, self.shape[-1]).squeeze(1)

    def expected(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.weights[0].product(x.view(len(x), -1, x.shape[-1]), ids)

    def ours(self, x: torch.Tensor, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
        return partial(tq.moe_matmul, x, self.quantized[0], ids)

    def peers(
        self,
        library: Ggml,
        scope: ExitStack,
        tensors: list[int],
        x: torch.Tensor,
        routings: Routings,
    ) -> list[Product]:
        rows = x.view(len(x), -1, x.shape[-1])
        return library.products(scope, rows, [(tensors[0], ids) for ids in routings])


class Layer(Projection):
    """Gate, up, SiLU, down and the weighted sum, which rounds activations twice."""

    slack = 2

    def __init__(self, format: str, experts: Experts) -> None:
        super().__init__(format, experts, "up")
        down = (experts.count, experts.hidden, experts.intermediate)
        self.weights += [RandomWeight(self.shape, format), RandomWeight(down, format)]
        self.quantized += [weight.quantized(torch.float32) for weight in self.weights[1:]]

    def expected(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        gate, up = (weight.product(x[:, None], ids) for weight in self.weights[:2])
        return self.weights[2].product(torch.nn.functional.silu(gate) * up, ids).sum(1)

    def ours(self, x: torch.Tensor, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
        gate, up, down = self.quantized
        return partial(tq.moe_ffn, x, (gate, up), down, ids, torch.ones(ids.shape))

    def peers(
        self,
        library: Ggml,
        scope: ExitStack,
        tensors: list[int],
        x: torch.Tensor,
        routings: Routings,
    ) -> list[Product]:
        return library.feed_forwards(scope, x, tensors, routings, torch.ones(routings[0].shape))


def rows_for(
    format: str,
    experts: Experts,
    side: str,
    args: argparse.Namespace,
    libraries: dict[str, Ggml],
    ceilings: Ceilings,
) -> Iterator[dict[str, object]]:
    work = Layer(format, experts) if side == "ffn" else Projection(format, experts, side)
    is_ggml = work.weights[0].is_ggml
    expert_bytes = sum(weight.nbytes for weight in work.quantized) / experts.count
    expert_weights = len(work.weights) * experts.hidden * experts.intermediate

    with ExitStack() as held:
        layouts = {}
        for name, library in libraries.items() if is_ggml else ():
            loaded = [library.layouts(held, w.ggml_bytes(), format, 1) for w in work.weights]
            for layout in loaded[0]:
                layouts[f"{name}/{layout}"] = library, [one[layout][0] for one in loaded]
        for tokens in args.tokens:
            x, routings = work.inputs(tokens), experts.routings(tokens)
            expected = work.expected(x, routings[0])
            calls = [work.ours(x, ids) for ids in routings]
            check(product.OURS, calls[0](), expected, work.slack * product.TOLERANCE)
            contenders: dict[str, Calls] = {product.OURS: calls}
            with ExitStack() as scope:
                for name, (library, tensors) in layouts.items():
                    products = contenders[name] = work.peers(library, scope, tensors, x, routings)
                    result = products[0].result(expected.shape)
                    check(name, result, expected, work.slack * product.PEER_TOLERANCE)
                read = expert_bytes * len(routings[0].unique())
                sizes = read, expert_weights * routings[0].numel()
                activations = "int8" if is_ggml else "float"
                row = product.measure(contenders, ceilings, args.seconds, activations, *sizes)
            yield {"tokens": tokens} | row


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--formats", nargs="+", type=options.any_format, default=_formats.GGML)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--projections",
        nargs="+",
        choices=["up", "down", "ffn"],
        default=["up", "down"],
        help="ffn is the whole layer",
    )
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
