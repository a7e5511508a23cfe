"""The metadata keys that start with the name of a file's architecture, with checked values."""

from typing import Any

from torchqkern._gguf import GgufFile

_MAX_SIZE = 1 << 30


class Settings:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture: str = file.get("general.architecture", str)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, *default)

    def size(self, key: str, *default: int) -> int:
        value = self.get(key, int, *default)
        if not 0 < value <= _MAX_SIZE:
            raise self.file.inconsistent(
                f"{self.architecture}.{key} must be from 1 to {_MAX_SIZE:,}, got {value:,}"
            )
        return value

    def positive(self, key: str, *default: float) -> float:
        value = self.get(key, float, *default)
        if value == 0:
            raise self.file.inconsistent(f"{self.architecture}.{key} must be above 0")
        return value

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise self.file.inconsistent(f"it lacks the tensor {tensor}")
        return self.file.tensors[tensor].shape

    def head_dim(self) -> int:
        heads = self.size("attention.head_count")
        size = self.size("attention.key_length", self.size("embedding_length") // heads)
        width = self.shape("blk.0.attn_output.weight")[-1]
        if heads * size != width or size % 2:
            raise self.file.inconsistent(
                f"{heads:,} heads of an even size must make the {width:,} columns of "
                f"blk.0.attn_output.weight, and it gives their size as {size:,}"
            )
        return size
