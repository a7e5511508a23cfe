"""Chooses the next token, with llama.cpp's samplers in llama.cpp's order."""

import argparse
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchqkern.cli._options import integer, number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for flags, kind, default, text in [
        (("--temp", "--temperature"), number(0, 100), 0.8, "0 takes the likeliest token"),
        (("--top-k",), integer(0), 40, "0 turns it off"),
        (("--top-p",), number(0, 1), 0.95, "1 turns it off"),
        (("--min-p",), number(0, 1), 0.05, "0 turns it off"),
        (("--repeat-penalty",), number(0.01, 100), 1.0, "1 turns it off"),
        (("--repeat-last-n",), integer(0), 64, "how many of the last tokens are penalized"),
        (("-s", "--seed"), integer(-1, 2**63 - 1), -1, "-1 takes a random one"),
    ]:
        text += f" (default: {default})"
        group.add_argument(*flags, type=kind, default=default, metavar="N", help=text)
    group.add_argument("--ignore-eos", action="store_true", help="never choose an end token")


def _check_finite(highest: Tensor) -> None:
    """It waits for the device, so it comes once all of a token's work is queued."""
    if not math.isfinite(highest):
        raise ValueError("the model's logits are not finite; if --dtype is f16, try bf16")


class Sampler:
    """The filters after top-k see only its candidates, which saves sorting the vocabulary.

    They alone leave the model's device. The draw is made on the CPU, so a seed suits any device.
    """

    def __init__(
        self, args: argparse.Namespace, ends: Sequence[int], never: Sequence[int] = ()
    ) -> None:
        from transformers import MinPLogitsWarper, TopPLogitsWarper

        self.args = args
        self.banned = torch.tensor([*never, *(ends if args.ignore_eos else ())], dtype=torch.int64)
        self.filters = [TopPLogitsWarper(args.top_p), MinPLogitsWarper(args.min_p)]
        self.generator = torch.Generator()
        if args.seed == -1:
            self.generator.seed()
        else:
            self.generator.manual_seed(args.seed)

    def __call__(self, logits: Tensor, history: list[int]) -> int:
        args, logits = self.args, logits.to(torch.float32, copy=True)
        highest = logits.max()
        if len(self.banned):
            self.banned = self.banned.to(logits.device)
            logits.index_fill_(0, self.banned, -torch.inf)
        if args.repeat_penalty != 1 and args.repeat_last_n:
            recent = torch.tensor(history[-args.repeat_last_n :], device=logits.device)
            seen = logits[recent]
            logits[recent] = (seen / args.repeat_penalty).where(
                seen > 0, seen * args.repeat_penalty
            )
        if args.temp == 0:
            token = logits.argmax()
            _check_finite(highest)
            return int(token)
        candidates = logits[None].topk(min(args.top_k or len(logits), len(logits)))
        _check_finite(highest)
        scores, tokens = (part.cpu() for part in candidates)
        for keep in self.filters:
            scores = keep(tokens, scores)  # type: ignore[arg-type]
        chances = ((scores[0] - scores.max()).double() / args.temp).softmax(0)
        return int(tokens[0, torch.multinomial(chances, 1, generator=self.generator)])
