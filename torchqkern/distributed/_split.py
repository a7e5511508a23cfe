"""Cuts a QuantTensor in the canonical layout, so that a part keeps the bits that it had."""

from collections.abc import Sequence
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import Format, lookup
from torchqkern._weights.linear import not_quantized
from torchqkern._weights.tensor import QuantTensor, from_canonical


def even_sizes(total: int, count: int, unit: int = 1) -> list[int]:
    """`count` multiples of `unit`, as equal as can be and the larger first, as in tensor_split."""
    each, spare = divmod(total // unit, count)
    return [unit * (each + (i < spare)) for i in range(count)]


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def checked_sizes(
    weight: QuantTensor, dim: int, parts: int | Sequence[int], name: str
) -> list[int]:
    """The size of each part along a negative `dim`. None is empty, and none cuts a block."""
    total = weight.shape[dim]
    if isinstance(parts, Sequence) and all(map(_is_integer, parts)):
        sizes = list(parts)
        if sum(sizes) != total or min(sizes, default=0) < 1:
            raise ValueError(f"{name} must be positive and add up to {total}, got {sizes}")
    elif isinstance(parts, Sequence) or not _is_integer(parts):
        raise TypeError(f"{name} must be a count or a list of sizes, got {parts!r}")
    elif 1 <= parts <= total:
        sizes = even_sizes(total, parts)
    else:
        raise ValueError(f"a dimension of {total} has from 1 to {total} shards, got {parts}")
    block = lookup(weight.format).block
    if dim == -1 and any(size % block for size in sizes):
        fitting = even_sizes(total, len(sizes), block)
        advice = f"{name}={fitting} fits" if all(fitting) else "shard its rows instead"
        raise ValueError(
            f"shards of {sizes} columns would cut a block: {weight.format} keeps {block} columns "
            f"in each; {advice}"
        )
    return sizes


def span(sizes: Sequence[int], rank: int) -> tuple[int, int]:
    """The (start, length) of a part, as `narrow` takes them."""
    return [0, *accumulate(sizes)][rank], sizes[rank]


def _columns(data: Tensor, format: Format, start: int, length: int) -> Tensor:
    """A row is a little-endian bit stream. Only in FPx can a cut fall inside a byte."""
    first, shift = divmod(start // format.block * format.block_bits, 8)
    count = format.row_bytes(length)
    part = data[..., first : first + count]
    if shift:
        following = data[..., first + 1 : first + count + 1]
        part = part >> shift | F.pad(following, (0, count - following.shape[-1])) << 8 - shift
    if unused := -(length // format.block * format.block_bits) % 8:
        part = part.clone()
        part[..., -1] &= 0xFF >> unused
    return part


def narrow(weight: QuantTensor, dim: int, start: int, length: int) -> QuantTensor:
    """A copy of a part along a negative `dim`. FPx columns keep their whole row's scale."""
    format, in_features = lookup(weight.format), weight.shape[-1]
    data, scales = weight._canonical(), weight._scales
    if dim == -1:
        data, in_features = _columns(data, format, start, length), length
    else:
        data = data.narrow(dim, start, length)
        if dim < -2 or format.has_row_scales:
            scales = scales.narrow(dim + 1, start, length)
    data = data.contiguous()
    return from_canonical(data, scales, format, in_features, weight.dtype, weight.device)


def shard(weight: QuantTensor, dim: int, rank: int, parts: int | Sequence[int]) -> QuantTensor:
    """A copy of part number `rank` of `weight` along `dim`, with exactly the values that it had.

    `parts` is their count, for the sizes of `torch.tensor_split`, or a list of their sizes. Columns
    can be cut only between blocks. No process group is needed.
    """
    if not isinstance(weight, QuantTensor):
        raise not_quantized(weight, "weight")
    dims = weight.dim()
    if not _is_integer(dim) or not -dims <= dim < dims:
        raise ValueError(f"dim must be from {-dims} to {dims - 1}, got {dim!r}")
    dim = dim % dims - dims
    sizes = checked_sizes(weight, dim, parts, "parts")
    if not _is_integer(rank) or not 0 <= rank < len(sizes):
        raise ValueError(f"rank must be from 0 to {len(sizes) - 1}, got {rank!r}")
    return narrow(weight, dim, *span(sizes, rank))
