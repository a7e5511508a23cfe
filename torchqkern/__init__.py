"""llama.cpp-class quantized inference inside PyTorch."""

from torchqkern import _startup  # noqa: F401

# isort: split
from torchqkern import _aten, distributed, nn  # noqa: F401  (_aten registers its handlers)
from torchqkern._attention import scaled_dot_product_attention
from torchqkern._convert import QuantizeReport, quantize_
from torchqkern._functional import linear
from torchqkern._info import __version__, info
from torchqkern._kv_cache import KVCache
from torchqkern._kv_paged import CacheFullError, PagedKVCache
from torchqkern._moe import moe_ffn, moe_matmul
from torchqkern._stored import from_plain, to_plain
from torchqkern._tensor import QuantTensor, quantize

__all__ = [
    "CacheFullError",
    "KVCache",
    "PagedKVCache",
    "QuantTensor",
    "QuantizeReport",
    "__version__",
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
