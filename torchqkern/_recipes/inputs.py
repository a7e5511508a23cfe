"""Collects what one layer's weights are multiplied by."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchqkern._recipes.roles import is_experts, shape_of
from torchqkern._weights.moe import gate_options
from torchqkern._weights.weighted import Moments
from torchqkern.nn import QuantExperts, _hf_experts
from torchqkern.reference.moe import activate

# All tokens stand in for those that an expert was not given, as this many tokens for each input.
_PRIOR = 0.25


class Routed(NamedTuple):
    """One call of a layer's experts."""

    x: Tensor  # (tokens, hidden)
    ids: Tensor  # (tokens, top_k)
    shares: Tensor  # (tokens, top_k)


def _routed(module: nn.Module, x: Tensor, *routing: Tensor) -> Routed:
    x = x.flatten(0, -2)
    if routing:
        return Routed(x, *(part.reshape(len(x), -1) for part in routing[:2]))
    rows = x.ne(0).any(-1).nonzero()  # Llama 4's get a row for each expert and token, mostly zeros
    ids = rows // (len(x) // shape_of((module, "down"))[0])
    return Routed(x[rows[:, 0]], ids, x.new_ones(ids.shape))


def _sums(x: Tensor, is_whole: bool) -> Tensor:
    x = x.float()
    return x.T @ x if is_whole else x.square().sum(0)


def checked(sums: Tensor) -> Tensor:
    if not sums.isfinite().all():
        raise ValueError("the model's activations are not finite; if it is float16, use bfloat16")
    return sums


class Experts:
    """The tokens are kept, and not each expert's sums: those can be many times larger."""

    def __init__(self, module: Any, calls: list[Routed]) -> None:
        self.module = module
        self.x, self.ids, self.shares = (torch.cat(parts) for parts in zip(*calls, strict=True))
        self._of_all: Tensor | None = None
        if isinstance(module, QuantExperts):
            parts = (module.gate, module.up) if module.gate_up is None else (module.gate_up,)
            self.gate_up = torch.cat([part.dequantize() for part in parts], 1)
            self.bias = module.gate_up_bias
            self.gating = gate_options(module.activation, module.alpha, module.limit)
            return
        self.gate_up, self.bias = _hf_experts.weight(module, "gate_up"), None
        if _hf_experts.flag(module, "has_bias"):
            self.bias = _hf_experts.arranged(module, "gate_up_proj_bias", module.gate_up_proj_bias)
        self.gating = gate_options(**_hf_experts.gating(module) or {})

    @torch.no_grad()
    def given(self, key: str, expert: int) -> tuple[Tensor, Tensor]:
        """The inputs of its "gate_up" or "down", and the router's weight for each."""
        tokens, places = (self.ids == expert).nonzero(as_tuple=True)
        x = self.x[tokens].float()
        if key == "down":
            weight = self.gate_up[expert].to(x.device, x.dtype)
            bias = None if self.bias is None else self.bias[expert].to(x.device, x.dtype)
            x = activate(nn.functional.linear(x, weight, bias), *self.gating)
        return x, self.shares[tokens, places].float().abs()

    def moments(self, key: str, expert: int) -> Moments | None:
        """A token counts as much as the router gives its result."""
        x, shares = self.given(key, expert)
        tokens, sums = 0.0, None
        if shares.any():
            shares = shares / shares.mean()
            tokens = len(shares) / float(shares.square().mean())
            sums = _sums(x * (shares * (tokens / len(shares))).sqrt()[:, None], True)
        if key == "gate_up" and len(self.x):
            if self._of_all is None:
                self._of_all = _sums(self.x, True) / len(self.x)
            prior = _PRIOR * x.shape[1]
            sums = self._of_all * prior if sums is None else sums.add_(self._of_all, alpha=prior)
            tokens += prior
        return None if sums is None else Moments(checked(sums), tokens)

    def squares(self, key: str) -> Iterator[tuple[Tensor, int]]:
        """For each expert, as llama-imatrix counts them."""
        for expert in range(len(self.gate_up)):
            x, _ = self.given(key, expert)
            yield _sums(x, False), len(x)


class Inputs:
    """An Observer. It keeps sums of squares, and if `is_whole` of all products."""

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole
        self.linears: dict[nn.Module, Moments] = {}
        self._calls: dict[nn.Module, list[Routed]] = defaultdict(list)
        self._last: tuple[Tensor, int, Moments] | None = None

    def __call__(self, module: nn.Module, arguments: list[Any]) -> None:
        x = arguments[0]
        if is_experts(module):
            return self._calls[module].append(_routed(module, *arguments))
        version = 0 if x.is_inference() else x._version
        last, its_version, shared = self._last or (None, 0, None)
        is_same = last is x and its_version == version
        if shared and is_same and self.linears.setdefault(module, shared) is shared:
            return  # as for the keys, after the queries
        rows = x.reshape(-1, x.shape[-1])
        sums = _sums(rows, self.is_whole)
        if (moments := self.linears.get(module)) is None:
            moments = self.linears[module] = Moments(sums, len(rows))
        else:
            moments.sums += sums
            moments.tokens += len(rows)
        self._last = x, version, moments

    def experts(self, module: nn.Module) -> Experts | None:
        calls = self._calls.pop(module, None)
        return Experts(module, calls) if calls else None

    def clear(self) -> None:
        self.linears.clear()
        self._calls.clear()
        self._last = None
