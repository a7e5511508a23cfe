"""torchqkern inside transformers. Importing this registers attn_implementation="torchqkern"."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("torchqkern.hf needs transformers: run `pip install 'torchqkern[hf]'`")

from torchqkern.hf import _attention  # noqa: F401  (registers its functions)
from torchqkern.hf._batching import batching
from torchqkern.hf._cache import QuantCache
from torchqkern.hf.decoder.optimize import optimize_
from torchqkern.hf.gguf.load import load_gguf, load_gguf_tokenizer
from torchqkern.hf.gguf.save import save_gguf, save_gguf_adapter
from torchqkern.hf.quantizer.quantizer import TorchqkernConfig, mark_quantized_

__all__ = [
    "QuantCache",
    "TorchqkernConfig",
    "batching",
    "load_gguf",
    "load_gguf_tokenizer",
    "mark_quantized_",
    "optimize_",
    "save_gguf",
    "save_gguf_adapter",
]
