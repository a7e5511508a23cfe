"""Collects quantized weights while transformers loads a checkpoint, and then installs them.

Until the end the model keeps its float parameters on the meta device, so the code that
transformers runs to initialize and tie weights never meets a QuantTensor.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

from torchqkern._stored import SUFFIXES, from_plain
from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.nn import _hf_experts
from torchqkern.nn._convert import hold
from torchqkern.nn._module import QuantModule, become, frozen
from torchqkern.nn.experts import GATING
from torchqkern.nn.linear import as_matrix

# A float parameter, and the names of the quantized weights that may be stored in its place.
_STORED_WEIGHTS = {
    "weight": ("weight",),
    "gate_up_proj": ("gate_up", "gate", "up"),
    "down_proj": ("down",),
}
_STORED_BIASES = {"gate_up_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"}
_DEVICE_MARK = "_torchqkern_device"


def _owner(model: nn.Module, key: str) -> tuple[Any, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def _same_values(one: Any, other: Any) -> bool:
    return (
        one._description == other._description
        and torch.equal(one._packed, other._packed)
        and torch.equal(one._scales, other._scales)
    )


def _check_shapes(parts: dict[str, Tensor], expected: dict[str, tuple[int, ...]]) -> None:
    found = {name: tuple(part.shape) for name, part in parts.items()}
    if found != expected:
        raise ValueError(f"the model's config asks for {expected}, and the checkpoint has {found}")


def _install_experts(module: Any, parts: dict[str, Any], settings: dict[str, Any]) -> None:
    if obstacle := _hf_experts.obstacle(module):
        raise ValueError(obstacle)
    expected: dict[str, tuple[int, ...]] = dict(_hf_experts.shapes(module))
    if "gate_up" not in parts:
        experts, rows, hidden = expected.pop("gate_up")
        expected["gate"] = expected["up"] = (experts, rows // 2, hidden)
    for name, stored in _STORED_BIASES.items():
        if _hf_experts.flag(module, "has_bias"):
            bias = getattr(module, name)
            expected[stored] = tuple(bias.shape)
            if not bias.is_meta:  # a float checkpoint's, which transformers has loaded
                parts[stored] = _hf_experts.arranged(module, name, bias.detach())
    _check_shapes(parts, expected)
    gate_up = parts["gate_up"] if "gate_up" in parts else (parts["gate"], parts["up"])
    biases = {k: nn.Parameter(parts[k]) for k in _STORED_BIASES.values() if k in parts}
    gating = {name: settings[name] for name in GATING if name in settings}
    stand_in = _hf_experts.quantized(module, gate_up, parts["down"], **biases, **gating)
    if settings.get("keep_on_cpu"):
        stand_in.cpu()
    become(module, stand_in.train(module.training))


class Arrivals:
    """The quantized weights of one call of from_pretrained."""

    def __init__(self) -> None:
        self.formats: dict[str, str] = {}  # by key, of the float weights that are to be quantized
        self.parts: dict[str, dict[str, Any]] = defaultdict(dict)  # by module, then by name
        self.settings: dict[str, dict[str, Any]] = {}  # by module, those that were stored
        self.ties: dict[str, str] = {}  # from the key of a tied weight to that of its source
        self.failure: tuple[str, Exception] | None = None

    def install(self, model: Any) -> None:
        """Raises the first error of the load, if there was one."""
        model._parameters.pop(_DEVICE_MARK, None)
        self._tie(model)
        for path, parts in self.parts.items() if self.failure is None else ():
            module, settings = model.get_submodule(path), self.settings.get(path, {})
            try:
                if _hf_experts.is_experts(module):
                    _install_experts(module, parts, settings)
                else:
                    _check_shapes(parts, {"weight": tuple(as_matrix(module, module.weight).shape)})
                    hold(module, parts["weight"])
            except ValueError as error:
                self.failure = path, error
                break
            if isinstance(module, QuantModule):
                module._take_settings(settings)
        if self.failure is not None:
            name, cause = self.failure
            raise ValueError(f"cannot load {name}: {cause}") from cause
        self.formats.clear()
        self.parts.clear()

    def take_over(self, model: Any, key: str, missing: set[str]) -> None:
        """Keeps transformers from filling this parameter, and from tying it."""
        missing.discard(key)
        for target, source in list(model.all_tied_weights_keys.items()):
            if key in (target, source):
                self.ties[target] = model.all_tied_weights_keys.pop(target)
                missing -= {target, source}

    def _tie(self, model: Any) -> None:
        """Shares a weight as the config says, unless the checkpoint has two that differ."""
        for keys in [*self.ties.items(), *model.all_tied_weights_keys.items()]:
            paths = [key.removesuffix(".weight") for key in keys]
            held = [self.parts[path] for path in paths if path in self.parts]
            if not held or not all(model.get_parameter(key).is_meta for key in keys):
                continue
            if len(held) == 1 or _same_values(*(parts["weight"] for parts in held)):
                self.parts.update(dict.fromkeys(paths, held[-1]))
                self.settings.setdefault(paths[0], self.settings.get(paths[1], {}))
                model.all_tied_weights_keys[keys[0]] = keys[1]


class _Receive(ConversionOps):
    """Takes the checkpoint's tensors for some parameters away from transformers."""

    def __init__(self, quantizer: Any) -> None:
        self.hf_quantizer = quantizer  # transformers does not cast the inputs of an op with one
        self.arrivals: Arrivals = quantizer.arrivals

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Receive":
        """transformers copies an op for each parameter, and all must fill one `Arrivals`."""
        return self

    def _receive(self, model: Any, key: str, tensors: dict[str, Tensor], missing: set[str]) -> None:
        self.arrivals.take_over(model, key, missing)
        # transformers will ask for the device of the first parameter, and cannot use "meta".
        mark = torch.empty(0, device=next(iter(tensors.values())).device)
        model.register_parameter(_DEVICE_MARK, nn.Parameter(mark))
        if self.arrivals.failure is not None:
            return
        try:
            parts = self._parts(model, key, tensors)
        except (TypeError, ValueError, RuntimeError) as error:
            # transformers would log it, fill the layer at random, and raise without the cause.
            self.arrivals.failure = key, error
        else:
            self.arrivals.parts[key.rpartition(".")[0]].update(parts)

    def _parts(self, model: Any, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError


def _single(value: Any) -> Tensor:
    return value[0] if isinstance(value, list) else value


class Quantize(_Receive):
    """Quantizes each float weight as it is read."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **context: Any) -> dict[str, Any]:
        model, formats, left = context["model"], self.arrivals.formats, {}
        for key, value in input_dict.items():
            tensor, (module, name) = _single(value), _owner(model, key)
            if key not in formats or tensor.shape != getattr(module, name).shape:
                formats.pop(key, None)  # so that transformers checks its shape
                left[key] = value
            else:
                self._receive(model, key, {key: tensor}, context["missing_keys"])
        return left

    def _parts(self, model: Any, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensor, (module, name) = tensors[key], _owner(model, key)
        if _hf_experts.is_experts(module):
            tensor = _hf_experts.arranged(module, name, tensor)
        tensor = as_matrix(module, tensor)
        return {name.removesuffix("_proj"): frozen(quantize(tensor, self.arrivals.formats[key]))}


class Open(_Receive):
    """Opens each weight that `to_plain` stored."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **context: Any) -> dict[str, Any]:
        tensors = {_stored_name(pattern): _single(value) for pattern, value in input_dict.items()}
        key = context["full_layer_name"]
        self._receive(context["model"], key, tensors, context["missing_keys"])
        return {}

    def _parts(self, model: Any, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = model.get_parameter(key).dtype
        if any(re.search(pattern, key) for pattern in model._get_dtype_plan(dtype)):
            dtype = torch.float32
        parts = from_plain(tensors)
        for name, part in parts.items():
            if not isinstance(part, QuantTensor):
                parts[name] = part.to(dtype)
                continue
            self.arrivals.settings[key.rpartition(".")[0]] = dict(part._settings)
            weight: Any = QuantTensor(part._packed, part._scales, part._description, dtype)
            # At once, since all the experts together may not fit on the device.
            parts[name] = frozen(weight.cpu() if part._settings.get("keep_on_cpu") else weight)
        return parts


def _patterns(names: Iterable[str]) -> list[str]:
    return [re.escape(f".{name}") + "$" for name in names]


def _stored_name(pattern: str) -> str:
    return pattern.replace("\\", "").strip(".$")


def stored_converters(quantizer: Any) -> list[WeightConverter]:
    """Route the stored tensors to `Open`, under the key of the float parameter they replace."""
    sources = {
        target: [name + suffix for name in names for suffix in SUFFIXES]
        for target, names in _STORED_WEIGHTS.items()
    }
    sources |= {target: [name] for target, name in _STORED_BIASES.items()}
    return [
        WeightConverter(_patterns(names), f".{target}", [Open(quantizer)])
        for target, names in sources.items()
    ]
