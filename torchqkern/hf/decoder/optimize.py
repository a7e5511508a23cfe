"""optimize_: gives a model's decoder layers the forward pass of _fused.py, wherever that is right.

Pickled models name this module, so FusedForward can never move.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchqkern._ops.layout import FLOAT_DTYPES
from torchqkern.hf._attention import NAME
from torchqkern.hf.decoder.fused import Plan, foreign_module

MODEL_TYPES = (
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "granitemoe",
)

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_NEEDED = {"position_embeddings", "cache"}
_RECORDINGS = ("output_attentions", "output_router_logits")


def _records(layer: Any, options: dict[str, Any]) -> bool:
    config = layer.self_attn.config
    return any(options.get(name, getattr(config, name, False)) for name in _RECORDINGS)


class FusedForward:
    """The `forward` of one decoder layer. It leaves to the layer's class what it cannot do."""

    plan: Plan | None = None

    def __init__(self, layer: nn.Module) -> None:
        self._layer: Any = weakref.ref(layer)  # which holds this: a cycle would outlive `del model`

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self._layer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._layer = weakref.ref(state["layer"])

    def _plan_for(self, layer: Any, x: Tensor, options: dict[str, Any]) -> Plan | None:
        if not x.is_cpu:
            self.plan = None  # which holds weights that the layer has since given up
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
            self.plan = None  # which may hold weights that the layer has since given up
            return None
        if not options.keys() >= _NEEDED or any(_GLOBAL_HOOKS):
            return None
        plan = self.plan
        if plan is None or not plan.is_current(layer):
            plan = self.plan = Plan(layer)
        if options.get("output_attentions") or (plan.may_record and _records(layer, options)):
            return None
        return plan if plan.is_possible else None

    def __call__(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        layer = self._layer()
        plan = None if is_compiling() or args else self._plan_for(layer, hidden_states, options)
        if plan is None:
            return type(layer).forward(layer, hidden_states, *args, **options)
        mask, angles = options.pop("attention_mask"), options.pop("position_embeddings")
        return plan.run(hidden_states, angles, mask.pattern, options.pop("cache"), options)


def _check_layer(name: str, layer: nn.Module) -> None:
    if "forward" in vars(layer) and not isinstance(layer.forward, FusedForward):
        raise ValueError(f"optimize_ cannot take {name}: another library has wrapped its forward")
    if foreign := foreign_module(layer):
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
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__.endswith("DecoderLayer")
        and type(module).__module__.startswith("transformers.models.")
    }
    if config.model_type not in MODEL_TYPES or not layers:
        raise ValueError(
            f"optimize_ takes transformers' own {', '.join(MODEL_TYPES)}; got "
            f"{type(model).__name__}, of type {config.model_type}"
        )
    if elsewhere := {p.device.type for p in model.parameters()} - {"cpu"}:
        raise ValueError(f"model must be on the CPU, and has parameters on {elsewhere.pop()}")
    for name, layer in layers.items():
        _check_layer(name, layer)
    model.set_attn_implementation(NAME)  # type: ignore[operator]
    for layer in layers.values():
        layer.forward = FusedForward(layer)
