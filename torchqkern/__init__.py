"""llama.cpp-class quantized inference inside PyTorch."""

from torchqkern import _startup  # noqa: F401

# isort: split
from torchqkern import distributed, nn
from torchqkern._info import __version__, info
from torchqkern._kv.attention import scaled_dot_product_attention
from torchqkern._kv.cache import KVCache
from torchqkern._kv.paged import CacheFullError, PagedKVCache
from torchqkern._recipes.importance import Importance
from torchqkern._recipes.quantize import quantize_
from torchqkern._stored import from_plain, to_plain
from torchqkern._weights import aten  # noqa: F401  (aten registers its handlers)
from torchqkern._weights.linear import linear
from torchqkern._weights.moe import moe_ffn, moe_matmul
from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.nn._dequantize import dequantize_
from torchqkern.nn._report import QuantizeReport

__all__ = [
    "CacheFullError",
    "Importance",
    "KVCache",
    "PagedKVCache",
    "QuantTensor",
    "QuantizeReport",
    "__version__",
    "dequantize_",
    "distributed",
    "from_plain",
    "info",
    "linear",
    "moe_ffn",
    "moe_matmul",
    "nn",
    "quantize",
    "quantize_",
    "scaled_dot_product_attention",
    "to_plain",
]
