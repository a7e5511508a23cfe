"""The model families that are known here, a file for each. To add one, add its file.

`shard_` needs them as much as `torchqkern.hf` does, so they lie below both, and import neither
transformers nor gguf.
"""

import importlib
import pkgutil

from torchqkern._architectures.base import Architecture


def _find() -> dict[str, Architecture]:
    found = {}
    for file in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(file.name)).values():
            if isinstance(value, type) and "model_type" in vars(value):
                found[value.model_type] = value()  # type: ignore[attr-defined]
    return dict(sorted(found.items()))


ARCHITECTURES = _find()


def architecture_of(module: object) -> Architecture | None:
    """The one whose modeling file defines the module's class."""
    return next((known for known in ARCHITECTURES.values() if known.class_of(module)), None)
