"""Finds the transformers models in and around a module, without importing transformers."""

import gc
import sys
import weakref
from contextlib import suppress
from typing import Any

from torch import nn

# Models that a search has found. It has found those around them too, and need not run again.
_found: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def base_class() -> Any:
    """PreTrainedModel, or None if no model can exist yet."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_transformers(module: nn.Module) -> bool:
    return isinstance(module, base_class() or ())


def models_in(module: nn.Module) -> list[Any]:
    return list(filter(is_transformers, module.modules()))


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, type.__subclasses__(cls)))


def models_around(module: nn.Module) -> list[Any]:
    """The models of which `module` is a part.

    A module does not know its parents, so the garbage collector is asked for all living models.
    """

    def holds(model: nn.Module) -> bool:
        is_built = "_modules" in vars(model)
        return is_built and model is not module and module in model.modules()

    if base_class() is None:
        return []
    if around := list(filter(holds, _found)):
        return around
    living = gc.get_referrers(*_with_subclasses(base_class()))  # an instance refers to its class
    around = [model for model in living if issubclass(type(model), base_class()) and holds(model)]
    _found.update(inner for model in around for inner in models_in(model))
    return around


def heads_of(model: Any) -> set[nn.Module]:
    """The modules that give the logits: the output embedding, or else a task's last layer."""
    with suppress(AttributeError, NotImplementedError):  # a model still being built, or a composite
        if (head := model.get_output_embeddings()) is not None:
            return set(head.modules())  # more than one if an adapter wraps it
    body = set(model.base_model.modules())
    return set([m for m in model.modules() if isinstance(m, nn.Linear) and m not in body][-1:])
