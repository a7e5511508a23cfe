"""How well logits predict a text, and how far they are from a base model's."""

import math
from array import array
from collections import defaultdict

import torch
from torch import Tensor

_ROWS_AT_ONCE = 16


class Scores:
    """Keeps a few numbers for each token, and never its logits."""

    def __init__(self) -> None:
        self._values: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))
        self._total_loss = 0.0

    def add(self, targets: Tensor, logits: Tensor, base_logits: Tensor | None = None) -> None:
        """targets: (tokens,). Logits: (tokens, vocabulary); only the scores leave their device."""
        targets, parts = targets.to(logits.device), defaultdict(list)
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            log_q, index = logits[rows].float().log_softmax(-1), targets[rows, None]
            new = {"loss": -log_q.gather(1, index)[:, 0]}
            if base_logits is not None:
                log_p = base_logits[rows].float().log_softmax(-1)
                new["base loss"] = -log_p.gather(1, index)[:, 0]
                new["kl"] = (log_p.exp() * (log_p - log_q)).sum(-1)
                new["same top"] = (log_p.argmax(-1) == log_q.argmax(-1)).float()
            for name, values in new.items():
                parts[name].append(values)
        for name, pieces in parts.items():
            values = torch.cat(pieces).cpu()
            if not values.isfinite().all():
                raise ValueError("the logits are not finite; if --dtype is f16, try bf16")
            self._values[name].extend(values.tolist())
            if name == "loss":
                self._total_loss += values.sum().item()

    def perplexity_so_far(self) -> float:
        return _exp(self._total_loss / len(self._values["loss"]))

    def __getitem__(self, name: str) -> Tensor:
        """Each token's "loss" and, with a base, its "base loss", "kl" and "same top"; in nats."""
        return torch.frombuffer(self._values[name], dtype=torch.float32).double()


def _exp(value: float) -> float:
    return torch.tensor(value, dtype=torch.float64).exp().item()  # math.exp can overflow


def mean(values: Tensor) -> tuple[float, float]:
    """With its standard error."""
    error = values.std().item() / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return values.mean().item(), error


def exp_mean(values: Tensor) -> tuple[float, float]:
    """Of losses, the perplexity and its standard error."""
    average, error = mean(values)
    return _exp(average), _exp(average) * error
