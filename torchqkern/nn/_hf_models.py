"""Finds the transformers models in and around a module, without importing transformers."""

import gc
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

# By id, the models that were seen as they were built, or that a search has found.
_known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def base_class() -> Any:
    """PreTrainedModel, or None if no model can exist yet."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_transformers(module: nn.Module) -> bool:
    return isinstance(module, base_class() or ())


def models_in(module: nn.Module) -> list[Any]:
    return list(filter(is_transformers, module.modules()))


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, type.__subclasses__(cls)))


def remember(model: nn.Module) -> None:
    _known[id(model)] = model


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """As `modules()`, for a module that may be half built, or changing on another thread."""
    parts, seen = [module], {id(module)}
    for part in parts:
        yield part
        for child in list(vars(part).get("_modules", {}).values()):
            if isinstance(child, nn.Module) and id(child) not in seen:
                seen.add(id(child))
                parts.append(child)


def _known_around(module: nn.Module) -> list[Any]:
    others = [m for ref in _known.valuerefs() if (m := ref()) is not None and m is not module]
    return [model for model in others if any(part is module for part in parts_of(model))]


def models_around(module: nn.Module) -> list[Any]:
    """The models of which `module` is a part. A module does not know its parents.

    A copy of a model, or one made before torchqkern was imported, is not known. The garbage
    collector finds those, slowly, so it is asked only about a module that has transformers' mark.
    """
    if around := _known_around(module):
        return around
    if base_class() is None or not any("_is_hf_initialized" in vars(m) for m in parts_of(module)):
        return []
    for referrer in gc.get_referrers(*_with_subclasses(base_class())):
        if issubclass(type(referrer), base_class()):  # an instance refers to its class
            remember(referrer)
    return _known_around(module)


def heads_of(model: Any) -> set[nn.Module]:
    """The modules that give the logits: the output embedding, or else a task's last layer."""
    with suppress(AttributeError, NotImplementedError):  # a model still being built, or a composite
        if (head := model.get_output_embeddings()) is not None:
            return set(head.modules())  # more than one if an adapter wraps it
    body = set(model.base_model.modules())
    return set([m for m in model.modules() if isinstance(m, nn.Linear) and m not in body][-1:])
