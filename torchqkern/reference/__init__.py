"""Every op in plain torch, on any device: the oracle of the tests, and the spec to read first.

These functions take weights in the canonical layout, so `pack` and `unpack` have no counterpart
here. They are slow, and expand the whole weight.
"""

from torchqkern.reference.attention import attention, hadamard, kv_read, paged_attention
from torchqkern.reference.fused import fused_linear, fused_moe_ffn
from torchqkern.reference.layer import add_norm, rope, route, rows_to_store
from torchqkern.reference.moe import moe_ffn, moe_matmul
from torchqkern.reference.ops import dequantize, embedding, linear, quantize
from torchqkern.reference.recurrent import causal_conv, gated_delta

__all__ = [
    "add_norm",
    "attention",
    "causal_conv",
    "dequantize",
    "embedding",
    "fused_linear",
    "fused_moe_ffn",
    "gated_delta",
    "hadamard",
    "kv_read",
    "linear",
    "moe_ffn",
    "moe_matmul",
    "paged_attention",
    "quantize",
    "rope",
    "route",
    "rows_to_store",
]
