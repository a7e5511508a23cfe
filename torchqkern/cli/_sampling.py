"""Chooses the next token, with llama.cpp's samplers in llama.cpp's order."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchqkern.cli._options import integer, number

# An option: its default, and its name in the GenerationConfig of a GGUF file's model.
_DEFAULTS = {
    "temp": (0.8, "temperature"),
    "top_k": (40, "top_k"),
    "top_p": (0.95, "top_p"),
    "min_p": (0.05, "min_p"),
    "repeat_penalty": (1.0, "repetition_penalty"),
    "repeat_last_n": (64, "penalty_last_n"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for flags, kind, text in [
        (("--temp", "--temperature"), number(0, 100), "0 takes the likeliest token"),
        (("--top-k",), integer(-1), "0 or -1 turns it off"),
        (("--top-p",), number(0, 1), "1 turns it off"),
        (("--min-p",), number(0, 1), "0 turns it off"),
        (("--repeat-penalty",), number(0.01, 100), "1 turns it off"),
        (("--repeat-last-n",), integer(-1), "how many of the last tokens are penalized; -1 is all"),
    ]:
        default, _ = _DEFAULTS[flags[0][2:].replace("-", "_")]
        text += f" (default: a GGUF file's own, or else {default})"
        group.add_argument(*flags, type=kind, metavar="N", help=text)
    group.add_argument(
        "-s",
        "--seed",
        type=integer(-1, 2**63 - 1),
        default=-1,
        metavar="N",
        help="-1 takes a random one (default: -1)",
    )
    group.add_argument("--ignore-eos", action="store_true", help="never choose an end token")


def follow_file(args: argparse.Namespace, config: Any) -> None:
    """Sets the options that were not given to what a GGUF file recommends, if it does."""
    if args.temp is None and config.do_sample is False:
        args.temp = 0.0
    for option, (_, name) in _DEFAULTS.items():
        if getattr(args, option) is None:
            setattr(args, option, getattr(config, name, None))


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    ids = [*ids] if isinstance(ids, list) else [ids]
    return _known(model, [*ids, tokenizer.eos_token_id])


def suppressed_tokens(model: Any) -> list[int]:
    return _known(model, model.generation_config.suppress_tokens or [])


def _known(model: Any, tokens: list[Any]) -> list[int]:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    return [token for token in tokens if token is not None and 0 <= token < vocabulary]


def check_finite(highest: Tensor | float) -> None:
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

        unset = {name: usual for name, (usual, _) in _DEFAULTS.items() if vars(args)[name] is None}
        self.args = args = argparse.Namespace(**vars(args) | unset)
        self.banned = torch.tensor([*never, *(ends if args.ignore_eos else ())], dtype=torch.int64)
        self.filters = [TopPLogitsWarper(args.top_p), MinPLogitsWarper(args.min_p)]
        self.generator = torch.Generator()
        if args.seed == -1:
            self.generator.seed()
        else:
            self.generator.manual_seed(args.seed)

    def adjust(self, logits: Tensor, history: list[int]) -> None:
        """Bans and penalizes tokens, in place."""
        args = self.args
        if len(self.banned):
            self.banned = self.banned.to(logits.device)
            logits.index_fill_(0, self.banned, -torch.inf)
        if args.repeat_penalty != 1 and args.repeat_last_n:
            last = history if args.repeat_last_n == -1 else history[-args.repeat_last_n :]
            recent = torch.tensor(last, device=logits.device)
            seen = logits[recent]
            logits[recent] = (seen / args.repeat_penalty).where(
                seen > 0, seen * args.repeat_penalty
            )

    def top_k(self, vocabulary: int) -> int:
        return self.args.top_k if 0 < self.args.top_k < vocabulary else vocabulary

    def draw(self, scores: Tensor, tokens: Tensor) -> int:
        """From the candidates that top-k has left, each (1, k) on the CPU."""
        for keep in self.filters:
            scores = keep(tokens, scores)  # type: ignore[arg-type]
        chances = ((scores[0] - scores.max()).double() / self.args.temp).softmax(0)
        return int(tokens[0, torch.multinomial(chances, 1, generator=self.generator)])

    def __call__(self, logits: Tensor, history: list[int]) -> int:
        logits = logits.to(torch.float32, copy=True)
        highest = logits.max()
        self.adjust(logits, history)
        if self.args.temp == 0:
            token = logits.argmax()
            check_finite(highest)
            return int(token)
        scores, tokens = logits[None].topk(self.top_k(len(logits)))
        check_finite(highest)
        return self.draw(scores.cpu(), tokens.cpu())
