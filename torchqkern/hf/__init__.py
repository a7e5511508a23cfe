"""torchqkern inside transformers."""

from torchqkern.hf._load import load_gguf, load_gguf_tokenizer
from torchqkern.hf._quantizer.quantizer import TorchqkernConfig, mark_quantized_

__all__ = ["TorchqkernConfig", "load_gguf", "load_gguf_tokenizer", "mark_quantized_"]
