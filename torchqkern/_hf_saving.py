"""Keeps transformers' own save_pretrained away from a model that holds QuantTensors.

That one writes config.json over the folder's, and only then fails on the weights. Pickled models
name `save_pretrained`, so it can never move.
"""

from functools import partial
from typing import Any

from torch import nn

from torchqkern._tensor import QuantTensor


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
    if is_transformers(model):
        vars(model).setdefault("save_pretrained", partial(save_pretrained, model))
