"""The transformers quantizer."""

import sys
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchqkern._formats import lookup
from torchqkern._recipes.quantize import plan
from torchqkern._stored import VERSION, check_version
from torchqkern._weights.mixes import MIXES, main_format, recipe_name
from torchqkern._weights.tensor import QuantTensor, check_dtype
from torchqkern.hf.quantizer import loading
from torchqkern.nn._convert import MIX, Conversion, Filter, formats_of, parameter_bytes
from torchqkern.nn._dequantize import METHOD, dequantize_
from torchqkern.nn._hf_models import models_in
from torchqkern.nn._hf_saving import GUARD, GUARD_KEY, make_saveable
from torchqkern.nn._report import LayerReport, QuantizeReport

# Pickled experts hold their model's config, and so name this module. Version 1 knew it by these.
for _former in ("torchqkern.hf._quantizer", "torchqkern.hf._quantizer.quantizer"):
    sys.modules[_former] = sys.modules[__name__]


@register_quantization_config(METHOD)
class TorchqkernConfig(QuantizationConfigMixin):
    """Makes from_pretrained quantize each weight as it is read, as `quantize_` would.

    `format` may be a mix, and `head` is as there. `modules_to_not_convert` names modules that stay
    in floating point, by any whole parts of their path: "lm_head", "layers.0" or
    "self_attn.q_proj".
    """

    head: str | None = None  # version 1 has none

    def __init__(
        self,
        format: str,
        *,
        head: str | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
    ) -> None:
        names = [] if modules_to_not_convert is None else modules_to_not_convert
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"modules_to_not_convert must be a list of names, got {names!r}")
        self.quant_method = METHOD  # type: ignore[assignment]
        self.version = VERSION
        self.format = recipe_name(format)
        self.head = None if head is None else lookup(head).name
        self.modules_to_not_convert = list(names)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        check_version(options.pop("version", VERSION), "model")
        return super().from_dict(options, return_unused_kwargs, **kwargs)


def leaving_out(model: nn.Module, left_out: list[str]) -> Filter:
    paths = [f".{path}." for path, _ in model.named_modules()]
    for name in left_out:
        if not any(f".{name}." in path for path in paths):
            raise ValueError(
                f"modules_to_not_convert has {name!r}, which is no part of the path of a module "
                f"of {type(model).__name__}; named_modules() lists them"
            )
    return lambda module, path: not any(f".{name}." in f".{path}." for name in left_out)


def _as_loaded(model: nn.Module, layer: LayerReport) -> LayerReport:
    path, _, name = layer.name.rpartition(".")
    held = getattr(model.get_submodule(path), name, None)
    if layer.format is None or isinstance(getattr(held, "weight", held), QuantTensor):
        return layer
    return replace(layer, format=None, note="not in the checkpoint, or no kernel on its device")


def _misnames(conversion: Any, keys: set[str]) -> bool:
    """Whether it would rename a key that is right already, as those of a saved model are."""
    if not isinstance(conversion, WeightRenaming):
        return False
    trial = deepcopy(conversion)  # it remembers what it has matched
    return any(trial.rename_source_key(key)[0] not in keys for key in keys)


def _use_kernels_if_at_hand(model: Any, use: bool, kernel_config: Any, *rest: Any) -> None:
    """On a GPU, from_pretrained asks the hub for kernels by default, and fails if it is offline."""
    try:
        type(model).set_use_kernels(model, use, kernel_config, *rest)
    except Exception as error:  # the hub, its HTTP client and `kernels` each have their own
        if kernel_config is not None:
            raise
        warnings.warn(f"the model runs without the hub's kernels: {error}", stacklevel=2)


@register_quantizer(METHOD)
class TorchqkernQuantizer(HfQuantizer):
    """`report` tells what became of each layer of a float checkpoint."""

    quantization_config: TorchqkernConfig
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: TorchqkernConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.arrivals = loading.Arrivals()
        self.report: QuantizeReport | None = None

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_(model, dtype)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(
                "device_map must put a torchqkern model on one device, got "
                + " and ".join(sorted(places))
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before transformers looks for the weights."""
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("distributed_config must be None: a torchqkern model has one device")
        if getattr(config, GUARD_KEY, None) == GUARD:
            delattr(config, GUARD_KEY)
        return config

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        check_dtype(dtype, "dtype")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Plans on the meta device, where quantizing costs nothing."""
        for target, source in model.all_tied_weights_keys.items():  # transformers ties them later
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))
        config = self.quantization_config
        with torch.device("cpu"):
            if self.pre_quantized:  # only to estimate the sizes: the file decides
                conversion = Conversion(model, main_format(config.format), None, None, [])
            else:
                filter = leaving_out(model, config.modules_to_not_convert)
                conversion = plan(model, config.format, filter, config.head, models_in(model))
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in conversion.formats:
                self.arrivals.formats[key] = conversion.formats[parameter]
        if not self.pre_quantized:
            self.report = QuantizeReport(tuple(conversion.layers), parameter_bytes(model), 0)
        model.set_use_kernels = partial(_use_kernels_if_at_hand, model)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return not self.pre_quantized and param_name in self.arrivals.formats

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """What device_map="auto" and the warm-up of CUDA's allocator reckon with."""
        if param_name not in self.arrivals.formats:
            return param.element_size()
        format = lookup(self.arrivals.formats[param_name])
        return format.block_bits / format.block / 8

    def get_quantize_ops(self) -> loading.Quantize:
        return loading.Quantize(self)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        keys = set(model.state_dict())
        kept = [conversion for conversion in weight_conversions if not _misnames(conversion, keys)]
        return loading.stored_converters(self) + kept

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        vars(model).pop("set_use_kernels", None)
        self.arrivals.install(model)
        if self.report is not None:
            layers = tuple(_as_loaded(model, layer) for layer in self.report.layers)
            self.report = replace(self.report, layers=layers, bytes_after=parameter_bytes(model))
        if self.quantization_config.format in MIXES:
            vars(model)[MIX] = self.quantization_config.format
        if self.pre_quantized:
            model._weight_conversions = []  # those that opened the weights have no inverse
        make_saveable(*model.modules())


def mark_quantized_(model: PreTrainedModel) -> None:
    """Makes transformers treat a model that holds QuantTensors, however they came there, as it
    does one that was loaded with a `TorchqkernConfig`. That includes save_pretrained.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    weights = formats_of(model)
    if not weights:
        raise ValueError("model has no quantized weight; call torchqkern.quantize_ on it first")
    quantizer = TorchqkernQuantizer(TorchqkernConfig(weights.most_common(1)[0][0]))
    vars(model).update(is_quantized=True, quantization_method=METHOD, hf_quantizer=quantizer)
    quantizer.postprocess_model(model)
