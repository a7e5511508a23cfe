"""dequantize_: gives a model float weights again, in place."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchqkern._weights.tensor import QuantTensor, check_dtype, outside_inference_mode
from torchqkern.nn._hf_models import models_around, models_in
from torchqkern.nn._module import QuantModule, all_or_nothing
from torchqkern.nn._override import Outliving, Override
from torchqkern.nn.linear import QuantConv1D

Model = TypeVar("Model", bound=nn.Module)
METHOD = "torchqkern"
_MARKS = ("hf_quantizer", "quantization_method", "is_quantized")


def _holds_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantTensor) for parameter in model.parameters())


def _unmark(model: Any) -> None:
    """transformers then takes it for the float model that it is."""
    state = vars(model)
    for name in ("save_pretrained", Dequantize.name, MemoryFootprint.name):
        if isinstance(state.get(name), Override):
            del state[name]
    if state.get("quantization_method", METHOD) == METHOD:
        for name in _MARKS:
            state.pop(name, None)
    if state.get("_weight_conversions") == []:  # so that it saves in its checkpoints' form
        del state["_weight_conversions"]


def _forget_config(model: Any) -> None:
    if dict(getattr(model.config, "quantization_config", None) or {}).get("quant_method") == METHOD:
        del model.config.quantization_config


def _floats(dtype: torch.dtype | None) -> Callable[[Any], nn.Parameter]:
    @cache  # so that tied weights stay tied
    def parameter(weight: Any) -> nn.Parameter:
        return nn.Parameter(weight.dequantize(dtype))

    return parameter


def _has_adapter(model: nn.Module) -> bool:
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


def _adapter_parts(model: nn.Module, layers: set[nn.Module]) -> list[Any]:
    """Those of peft's modules around `layers` that know which way the weight is stored."""
    wrappers = [m for m in model.modules() if m._modules.get("base_layer") in layers]
    return [part for m in wrappers for part in m.modules() if "fan_in_fan_out" in vars(part)]


def dequantize_(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Makes each quantized layer of `model` the float layer that it stands for, and returns it.

    With `dtype`, all the model's floating-point parameters get that dtype. The new weights require
    gradients, unless the model has an adapter. If anything fails, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if dtype is not None:
        check_dtype(dtype, "dtype")
    for name, module in model.named_modules():
        if isinstance(module, QuantModule) and not module._has_float_form():
            raise TypeError(
                f"{name or 'the model'} is a {type(module).__name__} that stands for no one float "
                "layer, so the model is unchanged; dequantize() its weights one by one"
            )
    owners, floats = models_around(model) + models_in(model), _floats(dtype)
    modules = list(model.modules())
    transposed: set[nn.Module] = {module for module in modules if isinstance(module, QuantConv1D)}
    own = set(model.parameters())
    with all_or_nothing([*modules, *owners]), outside_inference_mode():
        for module in modules:
            if isinstance(module, QuantModule):
                module._become_float(floats)
            for name, weight in list(module._parameters.items()):
                if isinstance(weight, QuantTensor):
                    module._parameters[name] = floats(weight)
        for part in _adapter_parts(model, transposed):
            part.fan_in_fan_out = True
        is_frozen = any(map(_has_adapter, [model, *owners]))
        for parameter in set(model.parameters()) - own:
            parameter.requires_grad_(not is_frozen)
        finished = [owner for owner in owners if not _holds_quantized(owner)]
        for owner in finished:
            _unmark(owner)
    for owner in finished:
        _forget_config(owner)
    if dtype is not None:
        _cast(model, dtype)
    model._apply(lambda tensor: tensor)  # at which fused layers let go of the old weights
    return model


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Buffers, such as RoPE's frequencies, keep their precision."""
    parameter: Tensor
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for owner in models_in(model):
        owner.config.dtype = dtype


class Dequantize(Outliving):
    """transformers' own needs a quantizer, which a model has not after `quantize_`."""

    name = "dequantize"

    def __call__(self, dtype: torch.dtype | None = None) -> Any:
        return dequantize_(self.model(), dtype)


class MemoryFootprint(Outliving):
    """transformers' own counts a quantized weight as the floats that it stands for."""

    name = "get_memory_footprint"

    def __call__(self, return_buffers: bool = True) -> int:
        model = self.model()
        tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
        return sum(tensor.nbytes for tensor in tensors)
