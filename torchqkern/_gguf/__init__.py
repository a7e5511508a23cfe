"""Reads and writes GGUF files. Importing this needs the `gguf` package."""

from torchqkern._gguf.file import GgufFile, Stored

__all__ = ["GgufFile", "Stored"]
