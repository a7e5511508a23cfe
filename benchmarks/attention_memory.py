"""Shows how the extra memory of softcapped causal attention grows with the length. Needs glibc."""

from collections.abc import Callable

import torch
from torch import Tensor

import torchqkern as tq
from benchmarks import options
from benchmarks.memory import ScratchMeter
from benchmarks.report import Report

HEADS, KV_HEADS, HEAD_DIM = 2, 1, 128


def calls(length: int) -> dict[str, Callable[[], Tensor]]:
    query = torch.randn(1, HEADS, length, HEAD_DIM)
    key, value = (torch.randn(1, KV_HEADS, length, HEAD_DIM) for _ in range(2))
    cache = tq.KVCache(1, KV_HEADS, HEAD_DIM, "q8_0", "q8_0", rotate=False)
    cache.append(key, value)
    inputs = q, k, v = [x.detach().requires_grad_() for x in (query, key, value)]

    def attend() -> Tensor:
        return tq.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, softcap=50)

    @torch.enable_grad()
    def train() -> Tensor:
        output = attend()
        torch.autograd.grad(output, inputs, query)
        return output

    return {
        "q8_0 decode": lambda: cache.attend(query[:, :, -1:], softcap=50),
        "q8_0 prefill": lambda: cache.attend(query, softcap=50),
        "f32 prefill": attend,
        "with gradients": train,
    }


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--lengths", nargs="+", type=options.positive, default=[2048, 20480])
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        warm_up = calls(64)
        for call in warm_up.values():  # so that loading code does not count
            call()
        cases = {length: calls(length) for length in sorted(args.lengths)}
        meter = ScratchMeter()
        # Smallest first, since what a call keeps for reuse counts in all that follow it.
        peaks = {(n, name): meter.peak(cases[n][name]) / 1e6 for name in warm_up for n in cases}
    columns = {"length": "d"} | dict.fromkeys([*warm_up, "all logits"], ".1f")
    report = Report(setting | {"unit": "peak MB beyond inputs and output"}, columns, args.json)
    for n in cases:
        row = {name: peaks[n, name] for name in warm_up}
        report.add({"length": n, **row, "all logits": HEADS * n * n * 4 / 1e6})


if __name__ == "__main__":
    main()
