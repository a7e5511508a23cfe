"""Quantizes a weight so that the layer's output moves least, and not the weight.

With the mean square of each input, the encoders weigh each column's errors by that. With the
inputs' whole second moment H, they also round one column after another, and move the later ones
to make up for each error, as GPTQ does (Frantar et al., 2022). The blocks are ordinary ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchqkern._formats import Format, lookup
from torchqkern._weights.tensor import QuantTensor, from_canonical, quantize

_encode = torch.ops._torchqkern_weighted.encode
_FPX_COLUMNS = 64  # of one call of the encoder
_WEIGHTS_AT_ONCE = 1 << 23

# Other texts use inputs that the calibration hardly does. Each gets this share of the median's.
_FLOOR = 0.1
# Correlations are partly the text's own, and noisy when there are few tokens for each input. So
# H's diagonal grows by the first share, and by the second times the inputs for each token.
_DAMPING, _DAMPING_OF_FEW = 0.1, 1.0


class Feedback(NamedTuple):
    """H = inverse(shares) diag(importance) inverse(shares)^T, with its columns in `order`."""

    order: Tensor
    importance: Tensor
    shares: Tensor  # upper triangular, with ones on its diagonal


@dataclass(eq=False)
class Moments:
    """Of a layer's inputs: their sums of squares, or of all products, over `tokens` tokens."""

    sums: Tensor  # (in_features,) or (in_features, in_features)
    tokens: float
    _feedback: dict[tuple[int, int], Feedback] = field(default_factory=dict)

    def importance(self) -> Tensor:
        """Positive, and at most about 1."""
        squares = (self.sums if self.sums.dim() == 1 else self.sums.diagonal()).cpu().float()
        if not squares.any():
            return torch.ones_like(squares)
        squares = squares / squares.max()
        return squares + max(_FLOOR * float(squares.median()), 1e-12)

    def feedback(self, format: Format) -> Feedback:
        """Layers that share their input share this too."""
        group = 1 if format.is_fpx or format.encoder is None else format.encoder.group
        if (key := (format.block, group)) not in self._feedback:
            self._feedback[key] = self._factor(_order(self.importance(), *key))
        return self._feedback[key]

    def _factor(self, order: Tensor) -> Feedback:
        backwards, count = order.flip(0), len(order)
        sums = self.sums.cpu()
        moment = sums[backwards][:, backwards] / sums.diagonal().max()
        damping = _DAMPING + _DAMPING_OF_FEW * count / self.tokens
        moment.diagonal().copy_(self.importance()[backwards] * (1 + damping))
        root = torch.linalg.cholesky(moment).flip(0, 1)  # upper triangular
        pivots = root.diagonal().clone()
        identity = torch.eye(count, dtype=root.dtype, device="cpu")
        shares = torch.linalg.solve_triangular(root.div_(pivots), identity, upper=True)
        return Feedback(order, pivots.square(), shares.contiguous())


def _order(importance: Tensor, block: int, group: int) -> Tensor:
    """The important columns first, which leaves most others to make up for their errors.

    A group's columns stay together, and so do a block's groups: each scale is then chosen for the
    weights as the errors before have left them.
    """
    order = torch.arange(len(importance), device="cpu")
    for run, span in [(1, group), (group, block), (block, len(order))]:
        runs = order.view(-1, span // run, run)
        ranks = importance[runs].sum(-1).argsort(dim=-1, descending=True, stable=True)
        order = runs.take_along_dim(ranks[..., None], 1).flatten()
    return order


def _copy(rows: Tensor) -> Tensor:
    """For the encoder, which leaves the errors in it."""
    return rows.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def _with_feedback(rows: Tensor, format: Format, moments: Moments) -> tuple[Tensor, Tensor]:
    order, importance, shares = moments.feedback(format)
    step, limit = _FPX_COLUMNS if format.is_fpx else format.block, _limit(format)
    scales = None
    if format.is_fpx:  # a row has one scale, so it cannot wait for the errors
        _, scales = _encode(_copy(rows), format.name, moments.importance(), None, None, None)
    weights = rows.cpu()[:, order].float()
    errors, pieces = torch.empty_like(weights), []
    for first in range(0, len(order), step):
        now = slice(first, first + step)
        part = torch.addmm(weights[:, now], errors[:, :first], shares[:first, now], alpha=-1)
        part, own = part.nan_to_num_().clamp_(-limit, limit), shares[now, now].contiguous()
        if format.is_fpx:
            moved = part.clone()
            _encode(part, format.name, importance[now], own, None, scales)
            pieces.append(moved.addmm_(part, own, alpha=-1))  # the values that were chosen
        else:
            pieces.append(
                _encode(part, format.name, importance[now], own, order[now] % step, None)[0]
            )
        errors[:, now] = part
    if format.is_fpx:
        values = torch.cat(pieces, 1)[:, order.argsort()].nan_to_num_().contiguous()
        return _encode(values, format.name, importance, None, None, scales)  # type: ignore[no-any-return]
    blocks = torch.stack(pieces, 1)[:, order[::step].argsort()]
    return blocks.flatten(1), weights.new_empty(0)


def _limit(format: Format) -> float:
    assert format.encoder is not None
    return format.encoder.max_weight


def _matrix(weight: Tensor, format: Format, moments: Moments | None) -> tuple[Tensor, Tensor]:
    if moments is None:
        return torch.ops.torchqkern.quantize(weight.cpu(), format.name)  # type: ignore[no-any-return]
    has_feedback = moments.sums.dim() == 2 and bool(moments.sums.diagonal().any())
    results = [
        _with_feedback(rows, format, moments)
        if has_feedback
        else _encode(_copy(rows), format.name, moments.importance(), None, None, None)
        for rows in weight.split(max(_WEIGHTS_AT_ONCE // weight.shape[1], 1))
    ]
    data, scales = zip(*results, strict=True)
    return torch.cat(data), torch.cat(scales)


def quantize_weighted(
    weight: Tensor, format: str, moments_of: Callable[[int], Moments | None]
) -> QuantTensor:
    """As `quantize`. `moments_of` is asked for each matrix of a stack in turn, or for matrix 0."""
    spec, weight = lookup(format), weight.detach()
    is_sound = weight.dtype != torch.float64 and weight.numel() and not weight.is_meta
    if not (is_sound and all(abs(float(x)) <= _limit(spec) for x in weight.aminmax())):
        return quantize(weight, format)  # which says what is wrong
    matrices = weight if weight.dim() == 3 else [weight]
    results = [_matrix(matrix, spec, moments_of(n)) for n, matrix in enumerate(matrices)]
    data, scales = (
        torch.stack(x) if weight.dim() == 3 else x[0] for x in zip(*results, strict=True)
    )
    return from_canonical(data, scales, spec, weight.shape[-1], weight.dtype, weight.device)
