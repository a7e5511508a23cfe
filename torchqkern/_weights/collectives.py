"""A quantized weight in torch.distributed: DistributedDataParallel's broadcast, and `fully_shard`.

Ranks exchange its codes, so nothing is expanded or rounded on the way.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._weights.adapters import called_from
from torchqkern._weights.rows import from_records, record_bytes, records
from torchqkern._weights.tensor import QuantTensor

aten = torch.ops.aten


def _as_elements(tensor: Tensor) -> Tensor:
    """A weight's bytes as numbers of its dtype, which is that of the other tensors in a bucket."""
    if type(tensor) is not QuantTensor:
        return tensor
    parts = tensor._packed.flatten(), tensor._scales.flatten().view(torch.uint8)
    return torch.cat(parts).view(tensor.dtype)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_as_elements(tensor).reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    def shaped(piece: Tensor, like: Tensor) -> Tensor:
        if type(like) is not QuantTensor:
            return piece.view(like.shape)
        packed, scales = piece.view(torch.uint8).tensor_split([like._packed.numel()])
        parts = packed.view(like._packed.shape).clone(), like._scales.clone()
        parts[1].flatten().view(torch.uint8).copy_(scales)
        return QuantTensor(*parts, like._description, like.dtype)

    sizes = [t.nbytes // t.itemsize if type(t) is QuantTensor else t.numel() for t in tensors]
    return list(map(shaped, flat.split(sizes), tensors))


def broadcast(op: Any, tensors: Sequence[Tensor], *rest: Any) -> Any:
    """It has ended when this returns, even if the caller has asked not to wait."""
    if len(tensors) != 1 or type(tensors[0]) is not QuantTensor:
        return NotImplemented
    _, work = op([flat := flatten(tensors)], *rest)
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    tensors[0].copy_(unflatten(flat, tensors)[0])
    return tensors, work


def new_zeros(weight: QuantTensor, size: Sequence[int], **options: Any) -> Any:
    """`fully_shard` copies a rank's rows into these. Zero bytes are zeros in every format."""
    if not called_from("torch.distributed.fsdp."):
        return NotImplemented
    if size[-1] != weight.shape[-1]:
        raise ValueError("fully_shard cannot cut a quantized weight's columns: shard its rows")
    shape = (*size[:-1], record_bytes(weight.format, size[-1]))
    zeros = torch.zeros(shape, dtype=torch.uint8, device=weight.device)
    return from_records(zeros, weight.format, size[-1], weight.dtype)


def before_gathering(
    shard: QuantTensor, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
) -> tuple[tuple[Tensor, ...], Any]:
    """Where the ranks' shares differ, FSDP takes only pieces in the shape of the largest."""
    if shard.shape[1:] != size[1:]:
        raise ValueError("fully_shard must cut a quantized weight along its first dimension")
    held, ranks = records(shard), mesh.size()
    if size[0] % ranks == 0:
        return (held,), size
    padding = [0, -held.shape[-1] % size[-1], *[0, 0] * (len(size) - 2)]
    held = F.pad(held, [*padding, 0, math.ceil(size[0] / ranks) - len(held)])
    return tuple(piece.contiguous() for piece in held.split(size[-1], dim=-1)), size


def after_gathering(
    shard: QuantTensor, pieces: Sequence[Tensor], size: Any, dtype: torch.dtype, *, out: Any = None
) -> Any:
    held = torch.cat(list(pieces), dim=-1)[: size[0], ..., : record_bytes(shard.format, size[-1])]
    whole = from_records(held, shard.format, size[-1], dtype)
    if out is None:
        return whole, (whole._packed, whole._scales)  # whose memory FSDP frees and allocates again
    # Through `.data`, since a backward pass that has saved them would take this for a change.
    out._packed.data.copy_(whole._packed)
    out._scales.data.copy_(whole._scales)
    return None
