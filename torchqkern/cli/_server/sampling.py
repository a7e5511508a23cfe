"""Chooses each request's next token by its own settings and its own random numbers."""

import argparse
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from torchqkern.cli._sampling import Sampler, check_finite

_CANDIDATES = 64  # of each request, which leave the device together


class RequestSampler(Sampler):
    """With OpenAI's penalties, which count the answer's tokens, and its bias."""

    error: ValueError | None = None

    def __init__(
        self, args: argparse.Namespace, prompt: list[int], ends: Sequence[int], never: Sequence[int]
    ) -> None:
        super().__init__(args, ends, never)
        self.history, self.counts = list(prompt), Counter[int]()

    def adjust(self, logits: Tensor, history: list[int]) -> None:
        super().adjust(logits, history)
        args, changes = self.args, dict(self.args.logit_bias)
        if args.frequency_penalty or args.presence_penalty:
            for token, count in self.counts.items():
                penalty = count * args.frequency_penalty + args.presence_penalty
                changes[token] = changes.get(token, 0) - penalty
        if changes:
            tokens = torch.tensor([*changes], device=logits.device)
            logits.index_add_(0, tokens, logits.new_tensor([*changes.values()]))

    def next_token(self, logits: Tensor, scores: Tensor, tokens: Tensor) -> int:
        """`scores` and `tokens` are the best of `logits`, each (1, candidates) on the CPU."""
        check_finite(best := scores[0, 0].item())  # which is NaN if any logit is
        if self.args.temp == 0:
            token = int(tokens[scores == best].min())
        elif (count := self.top_k(len(logits))) <= scores.shape[1]:
            token = self.draw(scores[:, :count], tokens[:, :count])
        else:
            token = self.draw(*(part.cpu() for part in logits[None].topk(count)))
        self.history.append(token)
        self.counts[token] += 1
        return token


def choose(logits: Tensor, samplers: Sequence[RequestSampler | None]) -> Tensor:
    """logits: (requests, vocabulary). One that is gone, or that gets an `error`, gets token 0."""
    logits, chosen = logits.float(), [0] * len(samplers)
    present = [(i, sampler) for i, sampler in enumerate(samplers) if sampler is not None]
    for i, sampler in present:
        sampler.adjust(logits[i], sampler.history)
    scores, tokens = (part.cpu() for part in logits.topk(min(_CANDIDATES, logits.shape[1])))
    for i, sampler in present:
        try:
            chosen[i] = sampler.next_token(logits[i], scores[i : i + 1], tokens[i : i + 1])
        except ValueError as error:
            sampler.error = error
    return torch.tensor(chosen, device=logits.device)
