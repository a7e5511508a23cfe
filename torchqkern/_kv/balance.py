"""Takes offsets and outliers out of a sequence's keys before they are quantized.

A block's step is set by its largest value, so one large channel coarsens all the others. Keys are
stored as (key - offset) / scale, channel by channel, and queries undo that:

    q . key  =  (q * scale) . stored  +  q . offset

The last term is the same for all keys, so only a softcap or a sink can see it. A `balance` is FP32
(..., 2 * head_dim), the offsets and then the scales. A sequence's first keys fix it.
"""

import torch
from torch import Tensor

from torchqkern._kv.memory import lasting

_SAMPLES = 256
# RoPE turns most channels, so over a few keys they only seem to have a mean.
_STANDARD_ERRORS = 4
# The median of a squared Gaussian is its variance over this. That of a mean of many is close to 1.
_MEDIAN_SHORTFALL = 2.2
_MOST_DOUBLINGS = 4


def measure(keys: Tensor) -> Tensor:
    """The balance (..., 1, 2 * head_dim) for keys (..., positions, head_dim)."""
    keys = keys[..., :: -(-keys.shape[-2] // _SAMPLES), :].float().nan_to_num(0, 0, 0)
    count = keys.shape[-2]
    mean, power = keys.mean(-2, keepdim=True), keys.square().mean(-2, keepdim=True)
    typical = power.sort().values.narrow(-1, (keys.shape[-1] - 1) // 2, 1)
    typical = typical * _MEDIAN_SHORTFALL ** (1 / count)
    # A typical channel counts as one more key, so that a single key has a variance too.
    variance = (keys - mean).square().mean(-2, keepdim=True) + typical / count
    offset = torch.where(mean.square() * count > _STANDARD_ERRORS**2 * variance, mean, 0)
    # Keys and queries share an outlier's excess equally, which is best for queries of even size.
    # A power of two rounds neither.
    excess = (variance + (mean - offset).square()) / typical
    doublings = (excess.log2() / 4).floor().nan_to_num(0, 0, 0).clamp(0, _MOST_DOUBLINGS)
    return lasting(torch.cat([offset, doublings.exp2()], -1))


def apply(keys: Tensor, balance: Tensor) -> Tensor:
    offset, scale = balance.chunk(2, -1)
    return (keys - offset) / scale


def undo(stored: Tensor, balance: Tensor) -> Tensor:
    offset, scale = balance.chunk(2, -1)
    return stored * scale + offset


def meet(query: Tensor, balance: Tensor, with_offsets: bool) -> tuple[Tensor, Tensor | None]:
    """The query for stored keys and, if asked for, what each of its dot products then lacks.

    Both have their heads in dimension 1, where the query may have several for each of the keys'.
    """
    offset, scale = balance.unsqueeze(2).chunk(2, -1)
    groups = query.unflatten(1, (balance.shape[1], -1))
    lacking = (groups * offset).sum(-1).flatten(1, 2) if with_offsets else None
    return (groups * scale).to(query.dtype).flatten(1, 2), lacking
