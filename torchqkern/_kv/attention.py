"""scaled_dot_product_attention: torch's interface, brought to the 4-D operands of the kernel."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES
from torchqkern._kv.broadcast import broadcast
from torchqkern._kv.encoding import Encoding, check_device, integer
from torchqkern._kv.tensor import KVTensor
from torchqkern._ops import attention as kernels
from torchqkern._weights.tensor import FUNCTION_HANDLERS, QuantTensor, check_plain
from torchqkern.reference.attention import (
    first_position,
    grouped_product,
    hidden_keys,
    scores,
    softmax,
    with_sinks,
)

_FLOAT_FORMATS = {dtype: name for name, dtype in KV_DTYPES.items()} | {torch.float64: "f32"}


def _number(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} must be a number, got a tensor that requires a gradient")
    return float(value)


def check_dropout(dropout_p: float) -> None:
    if not 0 <= _number(dropout_p, "dropout_p") <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def check_extras(mask: Tensor | None, sinks: Tensor | None) -> None:
    if mask is not None:
        check_plain(mask, "attn_mask")
        if _is_causal_bias(mask):  # a tensor too, whose elements are whatever was in memory
            raise TypeError("attn_mask must not be a causal bias: this attention is causal already")
    if sinks is not None:
        check_plain(sinks, "sinks")


def logit_options(head_dim: int, scale: float | None, softcap: float | None) -> tuple[float, float]:
    """(scale, softcap) as the ops take them."""
    scale = 1 / math.sqrt(max(head_dim, 1)) if scale is None else _number(scale, "scale")
    softcap = 0.0 if softcap is None else _number(softcap, "softcap")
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
    if (keys.rotation or values.rotation) and query.dtype == torch.float16:  # could overflow
        if query.is_cuda:  # where an FP32 query would leave the tensor cores
            rotated = keys.apply(query).half()
            return values.undo(op(rotated, key, value, keys.format, values.format, *rest)[0])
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
    dtype, device_type = query.dtype, "cpu" if query.is_meta else query.device.type
    if not query.is_meta and torch.is_autocast_enabled(device_type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(device_type, enabled=False):
        logits = scores(query.to(wide), keys.decode(key, wide), scale, softcap)
        position = first_position(causal, query.shape[2], key.shape[2])
        hidden = hidden_keys(logits, mask, position, window)
        weights = softmax(with_sinks(logits, mask, hidden, sinks))[..., :-1].to(wide)
        weights = F.dropout(weights.contiguous(), dropout_p)
        return grouped_product(weights, values.decode(value, wide)).to(dtype)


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
    check_dropout(dropout_p)
    is_double = query.dtype == torch.float64
    if not is_double and torch.float64 in (key.dtype, value.dtype):
        raise TypeError(f"query must be float64 if key or value is, got {query.dtype}")
    check_extras(mask, sinks)
    window = 0 if window is None else integer(window, "window", 1)
    options = (sinks, *logit_options(keys.head_dim, scale, softcap), causal, window)

    # Quoted, or the annotations would be evaluated at every call.
    def attend_4d(q: Tensor, k: Tensor, v: Tensor, mask: "Tensor | None" = None) -> Tensor:
        if dropout_p > 0 or is_double:
            return _composite(q, k, v, keys, values, mask, *options, dropout_p)
        return encoded(kernels.attention, q, k, v, keys, values, mask, *options)

    q, k, v = query.shape, key.shape, value.shape
    is_4d = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if is_4d and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)):
        return attend_4d(query, key, value, mask)
    return broadcast(attend_4d, query, key, value, mask, enable_gqa)


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Its module imports all of Dynamo, so only a caller who has made one pays for that."""
    if mask is None or type(mask) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _positions(x: Tensor, name: str) -> int:
    if not isinstance(x, QuantTensor):
        _check_float(x, name)
    return x.shape[-2]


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
        lengths = _positions(query, "query"), _positions(key, "key")
        if (bias.seq_len_q, bias.seq_len_kv) != lengths:
            raise ValueError(
                f"attn_mask must be a causal bias for {lengths[0]} queries and {lengths[1]} keys, "
                f"got one for {bias.seq_len_q} and {bias.seq_len_kv}"
            )
        attn_mask, causal = None, bias.variant.name.lower()
    elif window is not None and not is_causal:
        if _positions(query, "query") != _positions(key, "key"):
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
