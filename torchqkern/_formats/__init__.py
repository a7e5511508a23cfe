"""What each weight and KV format is. C++, CUDA and Metal take it from here, through source.py.

The build reads this package before torchqkern can be imported, and without running this file. So
its imports are relative, and only kv.py and samples.py need torch.
"""

from .kv import KV, KV_BLOCK_BYTES, KV_DTYPES, KV_NUMBERS, kv_name
from .samples import random_canonical
from .table import ALIASES, ENCODED, FPX, GGML, KV_BLOCK, MAX_HEAD_DIM, Format, capabilities, lookup

__all__ = [
    "ALIASES",
    "ENCODED",
    "FPX",
    "GGML",
    "KV",
    "KV_BLOCK",
    "KV_BLOCK_BYTES",
    "KV_DTYPES",
    "KV_NUMBERS",
    "MAX_HEAD_DIM",
    "Format",
    "capabilities",
    "kv_name",
    "lookup",
    "random_canonical",
]
