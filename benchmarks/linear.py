"""Times tq.linear beside ggml and torch, and against the machine's ceilings."""

import argparse
import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch

import torchqkern as tq
from benchmarks import options, product, torch_peers
from benchmarks.ceilings import Ceilings, copies_for
from benchmarks.ggml import Ggml
from benchmarks.report import Report
from benchmarks.timing import Calls, check
from benchmarks.weights import RandomWeight
from torchqkern import _formats

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336)]
TOKENS = [1, 4, 16, 64, 512]


def rows_for(
    format: str,
    shape: tuple[int, int],
    args: argparse.Namespace,
    libraries: dict[str, Ggml],
    ceilings: Ceilings,
) -> Iterator[dict[str, object]]:
    """One row for each token count, all on the same weights."""
    dtype = getattr(torch, args.dtype)
    weight = RandomWeight(shape, format)
    first = weight.quantized(dtype)
    ours = [first, *(copy.deepcopy(first) for _ in range(copies_for(first.nbytes) - 1))]
    activations = args.activations or ("int8" if weight.is_ggml else "float")
    if activations == "float" and args.dtype == "bfloat16" and not weight.is_ggml:
        activations = "bfloat16"
    layers = {}
    for name in args.torch:
        peer = torch_peers.PEERS[name]
        dense = weight.dense(peer.dtype)
        layers[name] = [peer.make(dense) for _ in range(copies_for(dense.numel() * peer.bits / 8))]

    with ExitStack() as held:
        layouts = {
            f"{name}/{layout}": (library, tensors)
            for name, library in (libraries.items() if weight.is_ggml else ())
            for layout, tensors in library.layouts(
                held, weight.ggml_bytes(), format, len(ours)
            ).items()
        }
        for tokens in args.tokens:
            x = torch.randn(tokens, shape[1], dtype=dtype)
            expected = weight.product(x)
            calls = [partial(tq.linear, x, w, activations=args.activations) for w in ours]
            check(product.OURS, calls[0](), expected, product.TOLERANCE)
            contenders: dict[str, Calls] = {product.OURS: calls}
            for name, copies in layers.items():
                peer = torch_peers.PEERS[name]
                check(name, copies[0](x.to(peer.dtype)), expected, peer.tolerance)
                contenders[name] = [partial(layer, x.to(peer.dtype)) for layer in copies]
            with ExitStack() as scope:
                for name, (library, tensors) in layouts.items():
                    products = library.products(scope, x, [(tensor, None) for tensor in tensors])
                    check(
                        name, products[0].result(expected.shape), expected, product.PEER_TOLERANCE
                    )
                    contenders[name] = products
                work = first.nbytes, tokens * math.prod(shape)
                row = product.measure(contenders, ceilings, args.seconds, activations, *work)
            yield {"format": format, "N": shape[0], "K": shape[1], "M": tokens} | row


def _shape(text: str) -> tuple[int, int]:
    rows, _, columns = text.partition("x")
    return options.positive(rows), options.positive(columns)


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--formats", nargs="+", type=options.any_format, default=_formats.GGML)
    parser.add_argument("--shapes", nargs="+", type=_shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=options.positive, default=TOKENS, metavar="M")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--activations", choices=["int8", "float"])
    parser.add_argument("--torch", nargs="+", choices=torch_peers.PEERS, default=[], help="peers")
    options.add_libraries(parser)
    options.add_race(parser, seconds=0.3)
    args = parser.parse_args(argv)
    cases = list(itertools.product(args.formats, args.shapes))
    for format, shape in cases:
        if not _formats.lookup(format).fits(shape[1]):
            parser.error(f"{format} does not fit K = {shape[1]}; choose other --formats")

    with options.applied(args) as setting:
        libraries, ceilings = options.libraries(args), Ceilings(args.isa)
        setting |= {"dtype": args.dtype, "activations": args.activations or "default"}
        columns = {"format": "", "N": "d", "K": "d", "M": "d"}
        report = Report(setting, columns | product.columns([*libraries, *args.torch]), args.json)
        for format, shape in cases:
            for row in rows_for(format, shape, args, libraries, ceilings):
                report.add(row)


if __name__ == "__main__":
    main()
