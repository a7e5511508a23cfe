"""scaled_dot_product_attention: torch's interface, brought to the 4-D operands of the kernel."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES, MAX_HEAD_DIM
from torchqkern._kv import balance as balancing
from torchqkern._kv.broadcast import broadcast
from torchqkern._kv.checks import check_device, integer
from torchqkern._kv.encoding import Encoding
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


class Logits(NamedTuple):
    """As the ops take them."""

    sinks: Tensor | None
    scale: float
    softcap: float


def logit_options(
    head_dim: int, scale: float | None, softcap: float | None, sinks: Tensor | None = None
) -> Logits:
    scale = 1 / math.sqrt(max(head_dim, 1)) if scale is None else _number(scale, "scale")
    softcap = 0.0 if softcap is None else _number(softcap, "softcap")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number or None, got {scale}")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be finite and positive, or 0 or None; got {softcap}")
    return Logits(sinks, scale, softcap)


def check_head_dim(query: Tensor, keys: Encoding) -> None:
    if query.shape[-1] != keys.head_dim:
        raise ValueError(
            f"query must have the head size of the keys, {keys.head_dim}; got {query.shape[-1]}"
        )


def _check_balance(query: Tensor, balance: Tensor) -> None:
    """It meets the query before the op can check the keys that it belongs to."""
    if len(balance) not in (1, len(query)) or query.shape[1] % balance.shape[1]:
        raise ValueError(
            f"query must have the keys' batch size, {len(balance)}, and a multiple of their "
            f"{balance.shape[1]} heads; got shape {tuple(query.shape)}"
        )


def _in_coordinates(
    run: Callable[[Tensor, Tensor | None], Tensor],
    query: Tensor,
    keys: Encoding,
    values: Encoding,
    logits: Logits,
) -> Tensor:
    """Calls run(query, logit_offsets) with a query that meets the stored keys."""
    # A rotation could overflow FP16. But on CUDA an FP32 query would leave the tensor cores.
    is_widened = query.dtype == torch.float16 and (keys.rotation or values.rotation)
    is_widened = is_widened and not query.is_cuda
    query, offsets = query.float() if is_widened else query, None
    if keys.balance is not None:
        _check_balance(query, keys.balance)
        is_seen = logits.softcap != 0 or logits.sinks is not None
        query, offsets = balancing.meet(query, keys.balance, is_seen)
    turned = keys.turn(query)
    output = values.turn_back(run(turned.to(query.dtype) if keys.rotation else turned, offsets))
    return output.half() if is_widened and output.dtype == torch.float32 else output


def attend_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Encoding,
    values: Encoding,
    mask: Tensor | None,
    logits: Logits,
    causal: str,
    window: int,
) -> Tensor:
    """The op `attention`, on rows that are stored in these encodings."""
    rest = key, value, keys.format, values.format, mask, *logits, causal, window
    if not (keys.padding or keys.rotation or values.padding or values.rotation):
        return kernels.attention(query, *rest, None)[0]  # type: ignore[no-any-return]
    return _in_coordinates(
        lambda query, offsets: kernels.attention(query, *rest, offsets)[0],
        *(query, keys, values, logits),
    )


def attend_paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Encoding,
    values: Encoding,
    block_table: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    key_mask: Tensor | None,
    logits: Logits,
    window: int,
) -> Tensor:
    """The op `paged_attention`, likewise."""
    rest = key, value, keys.format, values.format, block_table, query_starts, key_lengths, *logits
    return _in_coordinates(
        lambda query, offsets: kernels.paged_attention(query, *rest, window, key_mask, offsets)[0],
        *(query, keys, values, logits),
    )


def _stored(x: Tensor, name: str) -> tuple[Tensor, Encoding]:
    """The rows of a key or value, and their encoding."""
    if type(x) is not Tensor:
        if isinstance(x, KVTensor):
            balance = x._balance
            if balance is None or (name == "key" and balance.shape[-2] == 1 and balance.numel()):
                return x._rows, x._encoding.with_balance(balance)
            # A cache's keys in the place of values, or with their heads in that of positions.
            return x.dequantize(torch.float32), Encoding("f32", x.shape[-1])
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
    options: Logits,
    causal: str,
    window: int,
    dropout_p: float,
) -> Tensor:
    """Plain torch, which holds all the logits: for dropout, float64 and very large heads."""
    sinks, scale, softcap = options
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
    options = logit_options(keys.head_dim, scale, softcap, sinks), causal, window
    is_large = max(keys.head_dim, values.head_dim) > MAX_HEAD_DIM
    if is_large and not torch.compiler.is_compiling():
        warnings.warn(
            f"the kernels take head sizes up to {MAX_HEAD_DIM}; larger ones run in plain torch, "
            "which holds all the logits",
            stacklevel=1,
        )

    # Quoted, or the annotations would be evaluated at every call.
    def attend_4d(
        q: Tensor, k: Tensor, v: Tensor, mask: "Tensor | None", balance: "Tensor | None"
    ) -> Tensor:
        if balance is not None and balance.shape[1] not in (1, k.shape[1]):
            balance = balance.repeat_interleave(k.shape[1] // balance.shape[1], 1)
        own = keys if balance is keys.balance else keys.with_balance(balance)
        if dropout_p > 0 or is_double or is_large:
            return _composite(q, k, v, own, values, mask, *options, dropout_p)
        return attend_dense(q, k, v, own, values, mask, *options)

    q, k, v = query.shape, key.shape, value.shape
    is_4d = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if is_4d and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)):
        return attend_4d(query, key, value, mask, keys.balance)
    return broadcast(attend_4d, query, key, value, mask, keys.balance, enable_gqa)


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


def _laid_out_as(query: Tensor, output: Tensor, dropout_p: float) -> Tensor:
    """torch's fused kernels order the output's memory as the query's, and callers `view` that."""
    is_fused = query.dim() == 4 and query.stride(-1) == 1 and not (dropout_p and query.is_cpu)
    if not is_fused or output.shape != query.shape:
        return output
    return torch.empty_like(query, dtype=output.dtype).copy_(output)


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
    output = attend(
        query, key, value, attn_mask, dropout_p, causal, scale, enable_gqa, softcap, window, sinks
    )
    return output if query.is_contiguous() else _laid_out_as(query, output, dropout_p)


FUNCTION_HANDLERS[F.scaled_dot_product_attention] = scaled_dot_product_attention
