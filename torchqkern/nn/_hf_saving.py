"""Keeps transformers' own save_pretrained away from a model that holds QuantTensors.

That one writes config.json over the folder's, and only then fails on the weights. Pickled models
name `save_pretrained` and `Saver`, so they can never move.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from torchqkern._weights.tensor import QuantTensor

_METHOD, _SAVER = "save_pretrained", "_torchqkern_saver"


class _Redirect:
    """A class's save_pretrained: a model's `Saver` if it has one, and else what it always was.

    A method bound to the model and kept in it would be a cycle, so `del model` would free nothing.
    One that held the model weakly would fail in `from_pretrained(...).save_pretrained(...)`.
    """

    def __init__(self, owner: type) -> None:
        self.owner: Any = owner
        self.replaced = vars(owner).get(_METHOD)

    def __get__(self, model: Any, cls: type) -> Any:
        saver = None if model is None else vars(model).get(_SAVER)
        if saver and inspect.getattr_static(cls, _METHOD) is self:  # not through a subclass's super
            return MethodType(saver.save, model)
        if self.replaced is not None:
            return self.replaced.__get__(model, cls)
        return getattr(super(self.owner, cls if model is None else model), _METHOD)


class Saver:
    """Kept in a model of class `owner`, it makes `save` that model's save_pretrained."""

    def __init__(self, owner: type, save: Callable[..., None]) -> None:
        self.owner, self.save = owner, save
        if not isinstance(vars(owner).get(_METHOD), _Redirect):
            setattr(owner, _METHOD, _Redirect(owner))

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.owner, self.save)


def save_with(model: nn.Module, save: Callable[..., None]) -> None:
    vars(model).pop(_METHOD, None)  # where a model pickled by an earlier release has its own
    vars(model)[_SAVER] = Saver(type(model), save)


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    if not any(isinstance(parameter, QuantTensor) for parameter in model.parameters()):
        return type(model).save_pretrained(model, *args, **kwargs)
    from torchqkern.hf import mark_quantized_

    mark_quantized_(model)  # which puts the quantizer's save_pretrained in this one's place
    return model.save_pretrained(*args, **kwargs)


def is_transformers(model: nn.Module) -> bool:
    """Imports nothing."""
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def make_saveable(model: nn.Module) -> None:
    if is_transformers(model) and not vars(model).keys() & {_METHOD, _SAVER}:
        save_with(model, save_pretrained)
