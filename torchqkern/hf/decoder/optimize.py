"""optimize_: gives decoder layers the forward pass of fused.py, wherever that is right."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchqkern._architectures import ARCHITECTURES, architecture_of
from torchqkern._architectures.base import Architecture
from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern.hf import _long_rope
from torchqkern.hf._attention import NAME
from torchqkern.hf.decoder.fused import FusedLayer, foreign_module
from torchqkern.hf.decoder.reader import Reader

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_NEEDED = {"position_embeddings", "cache"}
_RECORDINGS = ("output_attentions", "output_router_logits")


def _records(config: Any, options: dict[str, Any]) -> bool:
    return any(options.get(name, getattr(config, name, False)) for name in _RECORDINGS)


class FusedForward:
    """The `forward` of one decoder layer. It leaves to the layer's class what it cannot do."""

    fused: FusedLayer | None = None
    _class: type | None = None

    def __init__(self, layer: nn.Module) -> None:
        self._layer: Any = weakref.ref(layer)  # which holds this: a cycle would outlive `del model`

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self._layer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._layer = weakref.ref(state["layer"])

    def _fused_for(self, layer: Any, x: Tensor, options: dict[str, Any]) -> FusedLayer | None:
        if not x.is_cpu:
            self.fused = None  # which holds weights that the layer has since given up
            if not x.is_meta:
                warnings.warn(
                    f"the layers of optimize_ run on the CPU alone; on {x.device.type} the model "
                    "takes transformers' own, with the same quantized weights and attention",
                    stacklevel=1,
                )
            return None
        # Only the mask function of attn_implementation="torchqkern" gives a mask a pattern.
        if getattr(options.get("attention_mask"), "pattern", None) is None or layer.training:
            return None
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            warnings.warn(
                "the layers of optimize_ run only under torch.no_grad() or torch.inference_mode(); "
                "this call takes the slower ones, which give gradients",
                stacklevel=1,
            )
            return None
        if x.dtype not in FLOAT_DTYPES or torch.is_autocast_enabled("cpu"):
            self.fused = None  # which may hold weights that the layer has since given up
            return None
        if not options.keys() >= _NEEDED or any(_GLOBAL_HOOKS):
            return None
        fused = self.fused
        if fused is None or not fused.is_current(layer) or type(layer) is not self._class:
            self._class, architecture = type(layer), architecture_of(layer)
            fused = self.fused = FusedLayer(layer, architecture) if architecture else None
        if fused is None or not fused.is_possible or options.get("output_attentions"):
            return None
        return None if fused.may_record and _records(fused.attention.config, options) else fused

    def __call__(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        layer = self._layer()
        fused = None if is_compiling() or args else self._fused_for(layer, hidden_states, options)
        if fused is None:
            return type(layer).forward(layer, hidden_states, *args, **options)
        mask, angles = options.pop("attention_mask"), options.pop("position_embeddings")
        return fused.run(hidden_states, angles, mask.pattern, options.pop("cache"), options)


def _check_layer(name: str, layer: nn.Module, architecture: Architecture) -> None:
    if "forward" in vars(layer) and not isinstance(layer.forward, FusedForward):
        raise ValueError(f"optimize_ cannot take {name}: another library has wrapped its forward")
    if foreign := foreign_module(layer, architecture, Reader()):
        raise ValueError(
            f"optimize_ cannot take {name}: its {foreign[0]} is a {type(foreign[1]).__name__}, and "
            "must be transformers' own"
        )


def optimize_(model: nn.Module) -> None:
    """Makes a transformers model faster on the CPU, in place, for calls that need no gradients.

    Its attention becomes attn_implementation="torchqkern", and each decoder layer runs its norms,
    RoPE, router and feed-forward part as a few native calls. The state dict is unchanged.
    """
    config: Any = getattr(model, "config", None)
    if not isinstance(model, nn.Module) or config is None:
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    architecture = ARCHITECTURES.get(config.model_type)
    layers = {
        name: module
        for name, module in model.named_modules()
        if architecture is not None and architecture.class_of(module) == architecture.layer_class
    }
    if architecture is None or not layers:
        raise ValueError(
            f"optimize_ takes transformers' own {', '.join(ARCHITECTURES)}; got "
            f"{type(model).__name__}, of type {config.model_type}"
        )
    if elsewhere := {p.device.type for p in model.parameters()} - {"cpu"}:
        raise ValueError(f"model must be on the CPU, and has parameters on {elsewhere.pop()}")
    for name, layer in layers.items():
        _check_layer(name, layer, architecture)
    model.set_attn_implementation(NAME)  # type: ignore[operator]
    for layer in layers.values():
        layer.forward = FusedForward(layer)
    for module in model.modules():
        _long_rope.follow(module)
