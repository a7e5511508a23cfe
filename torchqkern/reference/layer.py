"""The steps of a decoder layer between its products.

They compute in the type `wide`. With FP32 there, they are also the ops' composite forms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern.reference.attention import hadamard


def norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """In x's dtype throughout. Without a weight there is no norm."""
    if weight is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight.to(x.dtype))


def add_norm(
    x: Tensor,
    update: Tensor | None,
    update_weight: Tensor | None,
    update_eps: float,
    weight: Tensor | None,
    eps: float,
    offset: float,
    scale: float,
    *,
    wide: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """(sum, normed). The norm is of the rounded sum."""
    total, normed = x.new_empty(0), x.new_empty(0)
    if update is not None:
        update = norm(update.to(wide), update_weight, update_eps, offset)
        x = total = (x + scale * update).to(x.dtype).contiguous()
    if weight is not None:
        normed = norm(x.to(wide), weight, eps, offset).to(x.dtype).contiguous()
    return total, normed


def rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
    *,
    wide: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    counts = heads, kv_heads, kv_heads
    q, k, v = qkv.unflatten(1, (sum(counts), qkv.shape[1] // sum(counts))).split(counts, 1)
    half = cos.shape[1] // 2

    def turn(x: Tensor, weight: Tensor | None) -> Tensor:
        x = norm(x.to(wide), weight, eps, offset)
        partners = torch.cat([-x[..., half : 2 * half], x[..., :half]], -1)
        turned = x[..., : 2 * half] * cos[:, None] + partners * sin[:, None]
        return torch.cat([turned, x[..., 2 * half :]], -1).to(qkv.dtype).contiguous()

    v = v.clone(memory_format=torch.contiguous_format)
    return turn(q, query_weight), turn(k, key_weight), v


def balanced(q: Tensor, k: Tensor, balance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Keys less their offset and over their scale, the query for those, and what it then lacks."""
    if balance is None:
        return q, k, q.new_zeros(q.shape[:2])
    offset, scale = balance.chunk(2, -1)
    groups = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    lacking = (groups * offset[:, :, None]).sum(-1).flatten(1)
    return (groups * scale[:, :, None]).flatten(1, 2), (k - offset) / scale, lacking


def rows_to_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    balance: Tensor | None,
    key_dim: int,
    value_dim: int,
    key_rotation: int,
    value_rotation: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What rope_write makes of rope's results, for pools of these head sizes.

    Gives the query, the keys and values before they are encoded, and the logit offsets, in float64.
    """

    def turn(x: Tensor, dim: int, rotation: int) -> Tensor:
        return hadamard(F.pad(x, (0, dim - x.shape[-1])), max(rotation, 1))

    q, k, lacking = balanced(q.double(), k.double(), balance)
    q, k = turn(q, key_dim, key_rotation), turn(k, key_dim, key_rotation)
    return q, k, turn(v.double(), value_dim, value_rotation), lacking


def route(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    offset: float,
    router_weight: Tensor,
    top_k: int,
    normalize: bool,
    shared_gate: Tensor | None,
    *,
    wide: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(normed, expert ids, their weights, the shared expert's). Ties go to the lowest id."""
    normed = norm(x.to(wide), norm_weight, eps, offset).to(x.dtype).contiguous()
    logits = F.linear(normed.to(wide), router_weight.to(wide))
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights = logits.softmax(1).gather(1, ids)
    if normalize:
        weights = weights / weights.sum(1, keepdim=True)
    shared = logits.new_empty(0)
    if shared_gate is not None:
        shared = F.linear(normed.to(wide), shared_gate.to(wide)).flatten().sigmoid()
    return normed, ids.int(), weights.float(), shared.float()
