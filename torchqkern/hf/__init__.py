"""torchqkern inside transformers."""

from torchqkern.hf._load import load_gguf, load_gguf_tokenizer

__all__ = ["load_gguf", "load_gguf_tokenizer"]
