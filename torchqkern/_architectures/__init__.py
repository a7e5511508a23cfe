"""The model families that are known here, a file for each. To add one, add its file.

`shard_` needs them as much as `torchqkern.hf` does, so they lie below both, and import neither
transformers nor gguf.
"""

import importlib
import pkgutil

from torchqkern._architectures.base import Architecture


def _find(member: str) -> dict[str, Architecture]:
    """Those whose own class states this member, by its value."""
    found = {}
    for file in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(file.name)).values():
            if isinstance(value, type) and member in vars(value) and hasattr(value, "model_type"):
                found[vars(value)[member]] = value()
    return dict(sorted(found.items()))


ARCHITECTURES = _find("model_type")
# With the subclasses that load files of another `gguf_name` into their base's model.
READERS = [*ARCHITECTURES.values()]
READERS += [x for x in _find("gguf_name").values() if "model_type" not in vars(type(x))]


def architecture_of(module: object) -> Architecture | None:
    """The one whose modeling file defines the module's class."""
    return next((known for known in ARCHITECTURES.values() if known.class_of(module)), None)


def writer_of(model_type: str) -> Architecture | None:
    """The one that knows how a GGUF file holds such a model."""
    others = (known for known in READERS if known.also_saves == model_type)
    return ARCHITECTURES.get(model_type) or next(others, None)
