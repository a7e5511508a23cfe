"""A file's hyperparameters, with checked values, and an account of those that nothing has read.

Keys are named here without the architecture that starts them in the file.
"""

import fnmatch
from typing import Any

import torch

from torchqkern._gguf.file import GgufFile, is_float

_MAX_SIZE = 1 << 30
_KEYS_NAMED = 8

# Outside the architecture's own: these describe the file, its vocabulary and its making.
_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.", "training.", "mradermacher.")
# llama.cpp applies these to any architecture: weights stored rotated, and a LoRA's settings.
_FOREIGN = ("prism.", "adapter.")
# A key that starts so says how to compute the model, whether or not llama.cpp knows it.
_ARITHMETIC = (
    "attention.",
    "rope.",
    "expert_",
    "swiglu_",
    "nextn_",
    "classifier_free_guidance",
    "logit_scale",
    "embedding_scale",
    "residual_scale",
    "tensor_data_layout",
)


def _named(keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_NAMED:,} more" if len(keys) > _KEYS_NAMED else ""
    return ", ".join(f"{key!r:.80}" for key in keys[:_KEYS_NAMED]) + more


class Settings:
    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture: str = file.get("general.architecture", str)
        self.used_tensors: set[str] = set()
        self._used_keys: set[str] = set()
        self._spellings: dict[str, str] = {}

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{self._spellings.get(key, key)}"

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self.file.metadata

    def also_spelled(self, key: str, other: str) -> None:
        """From now on, `other` stands for `key` where the file lacks that."""
        if other in self and key not in self:
            self._spellings[key] = other
        elif other in self:
            self._used_keys.add(self._full(other))
            if self.file.metadata[self._full(other)] != self.file.metadata[self._full(key)]:
                raise self.file.inconsistent(f"{self._full(key)} and {self._full(other)} differ")

    def get(self, key: str, kind: type, *default: Any) -> Any:
        """A number may be stored once for each layer, if they all agree."""
        full = self._full(key)
        self._used_keys.add(full)
        if kind not in (int, float) or not self.is_list(key) or key == "block_count":
            return self.file.get(full, kind, *default)
        values = self.per_layer(key)
        if len(set(values)) > 1:
            raise self.refusal(key, "its layers must all have the same")
        return self.file.checked(full, values[0], kind)

    def is_list(self, key: str) -> bool:
        return isinstance(self.file.metadata.get(self._full(key)), list)

    def per_layer(self, key: str) -> list[Any]:
        values, layers = self.get(key, list), self.size("block_count")
        if len(values) != layers or isinstance(values[0], str):
            raise self.file.inconsistent(
                f"{self._full(key)} must have a number for each of {layers:,} layers, got "
                f"{values[:8]!r:.60}"
            )
        return values

    def size(self, key: str, *default: int) -> int:
        value = self.get(key, int, *default)
        if not 0 < value <= _MAX_SIZE:
            raise self.file.inconsistent(
                f"{self._full(key)} must be from 1 to {_MAX_SIZE:,}, got {value:,}"
            )
        return value

    def positive(self, key: str, *default: float) -> float:
        value = self.get(key, float, *default)
        if value == 0:
            raise self.file.inconsistent(f"{self._full(key)} must be above 0")
        return value

    def accept(self, key: str, *neutral: Any) -> None:
        """Accounts for a key whose value, or each of whose items, changes nothing."""
        value = self.file.metadata.get(self._full(key))
        if all(item in neutral for item in (value if isinstance(value, list) else [value])):
            self._used_keys.add(self._full(key))

    def ignore(self, *patterns: str) -> None:
        """Accounts for keys that change no logit, whatever they hold. A `*` matches any text."""
        for pattern in patterns:
            self._used_keys.update(fnmatch.filter(self.file.metadata, self._full(pattern)))

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file.tensors:
            raise self.file.inconsistent(f"it lacks the tensor {tensor}")
        return self.file.tensors[tensor].shape

    def floats(self, tensor: str, count: int) -> list[float]:
        """The values of a tensor that goes into the config, and is no parameter."""
        if self.shape(tensor) != (count,) or not is_float(self.file.tensors[tensor].type):
            raise self.file.inconsistent(
                f"{tensor} must hold {count} floats, got shape {self.shape(tensor)}"
            )
        self.used_tensors.add(tensor)
        return self.file.read(tensor).floats(torch.float32).tolist()

    def refusal(self, key: str, reason: str) -> ValueError:
        """For a file that may be sound, and asks for what the model here cannot compute."""
        value = self.file.metadata[self._full(key)]
        return self.file.unsupported(f"it sets {self._full(key)} to {value!r:.60}; {reason}")

    def refuse_foreign_keys(self) -> None:
        if (kind := self.file.get("general.type", str, "model")) != "model":
            raise self.file.unsupported(f"its general.type is {kind!r:.40}, and not 'model'")
        if foreign := [key for key in self.file.metadata if key.startswith(_FOREIGN)]:
            raise self.file.unsupported(
                f"it sets {_named(foreign)}, by which llama.cpp changes what its weights mean"
            )

    def account(self) -> str | None:
        """Raises if a key that was not read would change the numbers. Gives a warning of the rest.

        llama.cpp writes 0 and false for what a model does not have.
        """
        metadata, arithmetic = self.file.metadata, tuple(map(self._full, _ARITHMETIC))
        unread = [
            k for k in metadata if k not in self._used_keys and not k.startswith(_DESCRIPTIVE)
        ]
        if refused := [key for key in unread if key.startswith(arithmetic) and metadata[key]]:
            raise self.file.unsupported(
                f"it sets {_named(refused)}, which a {self.architecture} model here cannot follow; "
                "if a key is a mistake, remove it with `gguf-new-metadata --remove-metadata`"
            )
        if not unread:
            return None
        return (
            f"{self.file.path} has keys that mean nothing to a {self.architecture} model here, and "
            f"have no effect: {_named(unread)}"
        )
