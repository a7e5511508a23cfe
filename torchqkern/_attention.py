"""scaled_dot_product_attention: torch's interface, brought to the 4-D operands of the kernel."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES
from torchqkern._kv_encoding import Encoding, check_device, integer
from torchqkern._kv_tensor import KVTensor
from torchqkern._ops import attention as kernels
from torchqkern._tensor import FUNCTION_HANDLERS, QuantTensor, check_plain
from torchqkern.reference.attention import (
    first_position,
    grouped_product,
    hidden_keys,
    scores,
    softmax,
    with_sinks,
)

_FLOAT_FORMATS = {dtype: name for name, dtype in KV_DTYPES.items()} | {torch.float64: "f32"}


def logit_options(head_dim: int, scale: float | None, softcap: float | None) -> tuple[float, float]:
    """(scale, softcap) as the ops take them."""
    scale = 1 / math.sqrt(max(head_dim, 1)) if scale is None else float(scale)
    softcap = 0.0 if softcap is None else float(softcap)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number or None, got {scale}")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be finite and positive, or 0 or None; got {softcap}")
    return scale, softcap


def check_head_dim(query: Tensor, keys: Encoding) -> None:
    if query.shape[-1] != keys.head_dim:
        raise ValueError(
            f"query must have the head size of the keys, {keys.head_dim}; got {query.shape[-1]}"
        )


def encoded(
    op: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Encoding,
    values: Encoding,
    *rest: Any,
) -> Tensor:
    """Runs an attention op on stored rows, in the coordinates of their encodings."""
    if query.dtype == torch.float16 and (keys.rotation or values.rotation):  # could overflow
        output = encoded(op, query.float(), key, value, keys, values, *rest)
        return output.half() if output.dtype == torch.float32 else output  # else autocast chose
    return values.undo(op(keys.apply(query), key, value, keys.format, values.format, *rest)[0])


def _stored(x: Tensor, name: str) -> tuple[Tensor, Encoding]:
    """The rows of a key or value, and their encoding."""
    if type(x) is not Tensor:
        if isinstance(x, KVTensor):
            return x._rows, x._encoding
        if isinstance(x, QuantTensor):
            if x.format not in KV_BLOCK_BYTES:
                raise ValueError(
                    f"a quantized {name} must be in one of {', '.join(KV_BLOCK_BYTES)}; "
                    f"got {x.format}"
                )
            return x._canonical(), Encoding(x.format, x.shape[-1])
    _check_float(x, name)
    return x, Encoding(_FLOAT_FORMATS[x.dtype], x.shape[-1])


def _check_float(x: Tensor, name: str) -> None:
    if type(x) is not Tensor:
        check_plain(x, name)
    if x.dtype not in _FLOAT_FORMATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")
    if x.is_nested or x.dim() < 2:
        got = "a nested tensor" if x.is_nested else tuple(x.shape)
        raise ValueError(f"{name} must have shape (..., positions, head size), got {got}")


def _composite(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Encoding,
    values: Encoding,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: str,
    window: int,
    dropout_p: float,
) -> Tensor:
    """Plain torch, which holds all the logits: for dropout and for float64."""
    kernels.check_operands(query, key, value, keys.head_dim, mask, sinks)
    dtype = query.dtype
    if query.is_cpu and torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        logits = scores(query.to(wide), keys.decode(key, wide), scale, softcap)
        position = first_position(causal, query.shape[2], key.shape[2])
        hidden = hidden_keys(logits, mask, position, window)
        weights = softmax(with_sinks(logits, mask, hidden, sinks))[..., :-1].to(wide)
        weights = F.dropout(weights.contiguous(), dropout_p)
        return grouped_product(weights, values.decode(value, wide)).to(dtype)


def _match_heads(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives key and value one number of heads, which divides query's."""
    counts = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = counts[0] if enable_gqa or counts[0] != 1 else counts[1 if counts[1] != 1 else 2]
    for n in counts[1:]:
        if n != heads and n != 1 and not (enable_gqa and n > 0 and heads % n == 0):
            rule = (
                "divide that of query" if enable_gqa else "be query's or 1, unless enable_gqa=True"
            )
            raise ValueError(
                f"the number of heads of key and value must {rule}; query has {counts[0]}, key "
                f"{counts[1]} and value {counts[2]}"
            )

    def widen(x: Tensor, n: int) -> Tensor:
        if x.shape[-3] == n or x.shape[-3] == 1:
            return x.expand(*x.shape[:-3], n, -1, -1)
        return x.repeat_interleave(n // x.shape[-3], -3)

    kv_heads = counts[1]
    if counts[1] != counts[2]:
        kv_heads = counts[2] if counts[1] == 1 else counts[1] if counts[2] == 1 else heads
    return widen(query, heads), widen(key, kv_heads), widen(value, kv_heads)


def _over_batches(
    attend: Callable[..., Tensor], batch: tuple[int, ...], operands: list[Tensor]
) -> Tensor:
    """Calls `attend` on 4-D views of operands whose leading sizes broadcast to `batch`."""
    count = math.prod(batch)
    sizes = [math.prod(x.shape[:-3]) for x in operands]
    if count == 0 or all(size == count or size == 1 for size in sizes):
        flat = [x.expand(*batch, -1, -1, -1).reshape(count, *x.shape[-3:]) for x in operands[:3]]
        # A mask keeps its own size, so that its gradient does too.
        flat += [x.flatten(0, -4)[:count] for x in operands[3:]]
        output = attend(*flat)
        return output.view(*batch, *output.shape[1:])
    # One stride cannot walk an operand that is shared along only some of the dimensions.
    parts = [[x[i if x.shape[0] > 1 else 0] for x in operands] for i in range(batch[0])]
    return torch.stack([_over_batches(attend, batch[1:], part) for part in parts])


def _broadcast(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    given = [query, key, value] if mask is None else [query, key, value, mask]
    rank = max(query.dim(), key.dim(), value.dim())
    operands = [x[(None,) * (max(rank, 4) - x.dim())] for x in given]
    batch = list(operands[0].shape[:-3])
    for x in operands[1:3]:
        batch = [b if a == 1 else a for a, b in zip(batch, x.shape[:-3], strict=True)]
    for name, x, original in zip(("query", "key", "value", "attn_mask"), operands, given):  # noqa: B905
        sizes = zip(x.shape[:-3], batch, strict=False)
        if original.dim() > rank or not all(n == size or n == 1 for n, size in sizes):
            raise ValueError(
                f"{name} must broadcast with the other inputs, whose batch sizes are "
                f"{tuple(batch[: max(rank - 3, 0)])}; got shape {tuple(original.shape)}"
            )
    operands[:3] = _match_heads(operands[0], operands[1], operands[2], enable_gqa)
    output = _over_batches(attend, tuple(batch), operands)
    return output.view(output.shape[-rank:])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: str,
    scale: float | None,
    enable_gqa: bool,
    softcap: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """scaled_dot_product_attention, with the alignment apart from the mask, as the op has it."""
    _check_float(query, "query")
    (key, keys), (value, values) = _stored(key, "key"), _stored(value, "value")
    if not query.is_cpu:
        check_device(query.device, "query")
    check_head_dim(query, keys)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    is_double = query.dtype == torch.float64
    if not is_double and torch.float64 in (key.dtype, value.dtype):
        raise TypeError(f"query must be float64 if key or value is, got {query.dtype}")
    if mask is not None:
        check_plain(mask, "attn_mask")
    if sinks is not None:
        check_plain(sinks, "sinks")
    window = 0 if window is None else integer(window, "window", 1)
    options = (sinks, *logit_options(keys.head_dim, scale, softcap), causal, window)

    def attend_4d(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if dropout_p > 0 or is_double:
            return _composite(q, k, v, keys, values, mask, *options, dropout_p)
        return encoded(kernels.attention, q, k, v, keys, values, mask, *options)

    q, k, v = query.shape, key.shape, value.shape
    is_4d = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if is_4d and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)):
        return attend_4d(query, key, value, mask)
    return _broadcast(attend_4d, query, key, value, mask, enable_gqa)


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Its module imports all of Dynamo, so only a caller who has made one pays for that."""
    if mask is None or type(mask) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """torch's function of this name, where key and value may be QuantTensors in a KV format.

    query: (..., heads, L, D); key: (..., kv_heads, S, D); value: (..., kv_heads, S, Dv).
    `softcap` makes the logits softcap * tanh(logits / softcap), before the mask is added.
    `window` lets a query see its own position and the window - 1 before it.
    `sinks`, of shape (heads,), are logits that join the softmax's denominator only.
    """
    causal = "upper_left" if is_causal else "none"
    if _is_causal_bias(attn_mask):
        bias: Any = attn_mask
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a causal bias")
        lengths = query.shape[-2], key.shape[-2]
        if (bias.seq_len_q, bias.seq_len_kv) != lengths:
            raise ValueError(
                f"attn_mask must be a causal bias for {lengths[0]} queries and {lengths[1]} keys, "
                f"got one for {bias.seq_len_q} and {bias.seq_len_kv}"
            )
        attn_mask, causal = None, bias.variant.name.lower()
    elif window is not None and not is_causal:
        if query.shape[-2] != key.shape[-2]:
            raise ValueError(
                f"window needs to know where {query.shape[-2]} queries stand among "
                f"{key.shape[-2]} keys: pass is_causal=True if they are the first, or "
                "attn_mask=causal_lower_right(queries, keys) if they are the last"
            )
        causal = "upper_left"
    return attend(
        query, key, value, attn_mask, dropout_p, causal, scale, enable_gqa, softcap, window, sinks
    )


FUNCTION_HANDLERS[F.scaled_dot_product_attention] = scaled_dot_product_attention
