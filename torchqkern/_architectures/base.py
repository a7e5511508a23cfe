"""What a family's file states. The defaults are those of a Llama-like decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torchqkern._architectures.layer import Attention, Layer, Mlp


class Architecture:
    """One `model_type` of transformers. Each subclass in this folder is found by itself."""

    model_type: ClassVar[str]
    folder: ClassVar[str]  # of transformers.models, whose modeling file has the classes named here
    layer_class: ClassVar[str]
    # The classes that run on a share of their heads or features, with one all-reduce. Any other
    # quantized layer gathers its output, which is right for any code that calls it.
    sharded: ClassVar[Mapping[str, Attention | Mlp]] = {}

    def layer(self, module: Any) -> Layer:
        """Describes a module of `layer_class`."""
        return Layer()

    def class_of(self, module: object) -> str | None:
        """The name of its class, if that is one of this model's own. A subclass is not."""
        kind = type(module)
        is_own = kind.__module__ == f"transformers.models.{self.folder}.modeling_{self.folder}"
        return kind.__qualname__ if is_own else None
