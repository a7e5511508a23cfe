"""Which arguments each op accepts, under the op's name.

These only say yes or no, which is quick. For a no, `refuse` has the CPU's binding look at
stand-ins of the same shapes, so that both devices raise the same errors from one set of messages.
"""

import math
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern._backends.mps.attention import CAUSAL, FLOAT_MAX, MAX_POSITIONS
from torchqkern._backends.mps.layout import matrix_shape
from torchqkern._backends.schemas import FfnArguments, ops
from torchqkern._formats import (
    FPX,
    GGML,
    KV_BLOCK,
    KV_BLOCK_BYTES,
    KV_DTYPES,
    MAX_HEAD_DIM,
    lookup,
)
from torchqkern.reference.moe import ACTIVATIONS, ALPHA, LIMIT

_INDEX_DTYPES = (torch.int32, torch.int64)
_MODES = (None, "float", "int8")
_MAX_FEATURES = 1 << 30
_SOFTCAPS = 1e-30, 1e30


def _stand_in(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    if argument.dtype in _INDEX_DTYPES:  # the binding reads these
        return argument.cpu()
    return torch.empty_strided(
        argument.shape, argument.stride(), dtype=argument.dtype, device="cpu"
    )


def refuse(name: str, arguments: tuple[Any, ...]) -> NoReturn:
    op = getattr(ops, name).default
    named = zip((argument.name for argument in op._schema.arguments), arguments, strict=True)
    tensors = {name: value for name, value in named if isinstance(value, Tensor)}
    first = next((name for name in ("packed", "gate") if name in tensors), next(iter(tensors)))
    place = "the weight's device" if first in ("packed", "gate") else f"the device of {first}"
    for other, tensor in tensors.items():
        if tensor.device != tensors[first].device:
            raise RuntimeError(
                f"{other} must be on {place}, {tensors[first].device}; got {tensor.device}"
            )
    op(*map(_stand_in, arguments))
    shapes = ", ".join(f"{name} {t.dtype} {tuple(t.shape)}" for name, t in tensors.items())
    raise RuntimeError(f"{name} takes these tensors on the CPU, but not on MPS: {shapes}")


# ---- Weights


@cache
def _matrix(format: str, rows: int, columns: int) -> tuple[tuple[int, ...], int] | None:
    """The shape of one packed matrix, and its count of scales."""
    in_range = 0 <= rows <= _MAX_FEATURES and 0 <= columns <= _MAX_FEATURES
    if format not in GGML + FPX or not in_range or not lookup(format).fits(columns):
        return None
    return matrix_shape(format, rows, columns), lookup(format).scale_count(rows)


def _is_weight(packed: Tensor, scales: Tensor | None, *description: Any) -> bool:
    matrix, shape = _matrix(*description), packed.shape
    return (
        matrix is not None
        and packed.dtype == torch.uint8
        and shape[-2:] == matrix[0]
        and packed.is_contiguous()
        and (
            scales is None
            or (scales.dtype == torch.float32 and scales.shape == (*shape[:-2], matrix[1]))
        )
    )


def _is_bias(bias: Tensor | None, x: Tensor, *shape: int) -> bool:
    return bias is None or (bias.shape == shape and bias.dtype == x.dtype)


def _is_routed(x: Tensor, ids: Tensor) -> bool:
    return (
        x.dtype in FLOAT_DTYPES
        and ids.dtype in _INDEX_DTYPES
        and ids.dim() == 2
        and ids.shape[0] == x.shape[0]
    )


def pack(data: Tensor, format: str, in_features: int) -> bool:
    return (
        data.dtype == torch.uint8
        and data.dim() >= 2
        and _matrix(format, data.shape[-2], in_features) is not None
        and data.shape[-1] == lookup(format).row_bytes(in_features)
    )


def unpack(packed: Tensor, *description: Any) -> bool:
    return _is_weight(packed, None, *description)


def dequantize(*arguments: Any) -> bool:
    return _is_weight(*arguments[:-1]) and arguments[-1] in FLOAT_DTYPES


def embedding(ids: Tensor, packed: Tensor, *rest: Any) -> bool:
    return dequantize(packed, *rest) and packed.dim() == 2 and ids.dtype in _INDEX_DTYPES


def linear(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, *rest: Any) -> bool:
    format, rows, columns, activations = rest
    return (
        _is_weight(packed, scales, format, rows, columns)
        and packed.dim() == 2
        and x.shape[-1:] == (columns,)
        and x.dtype in FLOAT_DTYPES
        and _is_bias(bias, x, rows)
        and activations in _MODES
    )


def moe_matmul(x: Tensor, ids: Tensor, packed: Tensor, *rest: Any) -> bool:
    *weight, columns, activations = rest
    return (
        _is_weight(packed, *weight, columns)
        and packed.dim() == 3
        and x.dim() in (2, 3)
        and _is_routed(x, ids)
        and x.shape == (*ids.shape[: x.dim() - 1], columns)
        and activations in _MODES
    )


def moe_ffn(*arguments: Any) -> bool:
    a = FfnArguments(*arguments)
    if a.x.dim() != 2 or a.gate.dim() != 3 or not (
        (a.up is None) == (a.up_scales is None) == (a.up_format is None)
    ):  # fmt: skip
        return False
    experts, is_clamped = len(a.gate), a.activation == "clamped_swiglu"
    return (
        all(_is_weight(*w) and w[0].shape[:-2] == (experts,) for w in a.weights())
        and _is_routed(a.x, a.expert_ids)
        and a.router_weights.shape == a.expert_ids.shape
        and a.router_weights.dtype in FLOAT_DTYPES
        and _is_bias(a.gate_up_bias, a.x, experts, 2 * a.intermediate_size)
        and _is_bias(a.down_bias, a.x, experts, a.x.shape[1])
        and a.activation in ACTIVATIONS
        and (math.isfinite(a.alpha) and a.limit > 0)
        and (is_clamped or (a.alpha, a.limit) == (ALPHA, LIMIT))
        and a.activations in _MODES
    )


# ---- Attention


def head_dim(stored: Tensor, format: str) -> int:
    """The numbers in a stored row; 0 if these are no rows of `format`."""
    if stored.dim() == 0 or stored.dtype != KV_DTYPES.get(format, torch.uint8):
        return 0
    dim = stored.shape[-1]
    if format not in KV_DTYPES:
        block_bytes = KV_BLOCK_BYTES.get(format)
        dim = 0 if block_bytes is None or dim % block_bytes else dim // block_bytes * KV_BLOCK
    return dim if dim <= MAX_HEAD_DIM else 0


def _is_indices(tensor: Tensor, *shape: int) -> bool:
    return tensor.dtype in _INDEX_DTYPES and tensor.shape == shape


def _attends(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
    key_format, value_format, sinks, scale, softcap, window, offsets = rest
    if offsets is not None and (offsets.dtype, offsets.shape) != (torch.float32, query.shape[:-1]):
        return False
    if key.dim() != 4 or value.shape[:-1] != key.shape[:-1] or query.dtype not in FLOAT_DTYPES:
        return False
    heads, kv_heads = query.shape[1], key.shape[1]
    return (
        query.shape[-1] == head_dim(key, key_format) > 0
        and head_dim(value, value_format) > 0
        and key.shape[2] <= MAX_POSITIONS
        and (heads == 0 or (kv_heads > 0 and heads % kv_heads == 0))
        and (sinks is None or (sinks.dtype in FLOAT_DTYPES and sinks.shape == (heads,)))
        and abs(scale) <= FLOAT_MAX
        and (softcap == 0 or _SOFTCAPS[0] <= softcap <= _SOFTCAPS[1])
        and window >= 0
    )


def _is_mask(mask: Tensor, *logits: int) -> bool:
    sizes = zip(mask.shape[::-1], logits[::-1], strict=False)
    return (
        mask.dtype in (torch.bool, *FLOAT_DTYPES)
        and mask.dim() <= len(logits)
        and all(size in (1, wanted) for size, wanted in sizes)
    )


def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
    *formats, mask, sinks, scale, softcap, causal, window, offsets = rest
    return (
        query.dim() == 4
        and _attends(query, key, value, *formats, sinks, scale, softcap, window, offsets)
        and key.shape[0] == query.shape[0]
        and causal in (CAUSAL[1:] if window else CAUSAL)
        and (mask is None or _is_mask(mask, *query.shape[:3], key.shape[2]))
    )


def paged_attention(query: Tensor, key_pool: Tensor, value_pool: Tensor, *rest: Any) -> bool:
    key_format, value_format, table, starts, lengths, *options, mask, offsets = rest
    return (
        query.dim() == 3
        and _attends(query, key_pool, value_pool, key_format, value_format, *options, offsets)
        and key_pool.shape[2] > 0
        and table.dim() == 2
        and table.dtype in _INDEX_DTYPES
        and _is_indices(starts, len(table) + 1)
        and _is_indices(lengths, len(table))
        and (mask is None or (mask.dtype == torch.bool and mask.shape[:-1] == (len(table),)))
        and (len(table) > 0 or len(query) == 0)
    )


def _is_writable(cache: Tensor) -> bool:
    """Taken in order of stride, each dimension must step over all that the ones before it span."""
    if cache.is_contiguous():
        return True
    span = 0
    for stride, size in sorted(zip(cache.stride(), cache.shape, strict=True)):
        if size > 1 and stride <= span:
            return False
        span += (size - 1) * stride
    return cache.stride(-1) == 1 or cache.shape[-1] == 1


def _writes(cache: Tensor, rows: Tensor, format: str, *leading: int) -> bool:
    dim = head_dim(cache, format)
    return (
        dim > 0
        and rows.dtype in FLOAT_DTYPES
        and rows.shape == (*leading, dim)
        and _is_writable(cache)
    )


def kv_write(cache: Tensor, rows: Tensor, format: str) -> bool:
    return _writes(cache, rows, format, *cache.shape[:-1])


def kv_write_slots(pool: Tensor, rows: Tensor, slots: Tensor, format: str) -> bool:
    return (
        pool.dim() == 4
        and _is_indices(slots, slots.numel())
        and _writes(pool, rows, format, len(slots), pool.shape[1])
    )


def kv_read(cache: Tensor, format: str, dtype: torch.dtype) -> bool:
    return head_dim(cache, format) > 0 and dtype in FLOAT_DTYPES


def hadamard(x: Tensor, block: int) -> bool:
    return (
        x.dtype in FLOAT_DTYPES
        and x.dim() > 0
        and 0 < x.shape[-1] <= MAX_HEAD_DIM
        and block > 0
        and block.bit_count() == 1
        and x.shape[-1] % block == 0
    )
