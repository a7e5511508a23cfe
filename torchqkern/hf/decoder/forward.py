"""The `forward` that optimize_ gives a decoder layer: a fused one, wherever that is right."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchqkern._architectures import architecture_of
from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern.hf._attention import NAME
from torchqkern.hf._snapshot import GLOBAL_HOOKS
from torchqkern.hf.decoder.composed import ComposedLayer
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.mixer import AROUND_A_MIXER, MixerLayer
from torchqkern.hf.decoder.native import NativeLayer
from torchqkern.nn._override import Override

_NEEDED = {"position_embeddings", "cache"}
_MIXERS = tuple(AROUND_A_MIXER.values())
_RECORDINGS = ("output_attentions", "output_router_logits")


def _records(config: Any, options: dict[str, Any]) -> bool:
    return any(options.get(name, getattr(config, name, False)) for name in _RECORDINGS)


def _has_mixer(layer: nn.Module) -> bool:
    known = architecture_of(layer)
    return known is not None and not known.obstacle(layer) and known.layer(layer).mixer is not None


def kind_for(device: torch.device) -> type[FusedLayer]:
    return NativeLayer if device.type == "cpu" else ComposedLayer


class FusedForward(Override):
    """It leaves to the layer's class what it cannot do."""

    name = "forward"
    fused: FusedLayer | None = None
    _made_for: tuple[torch.device, torch.dtype] | None = None

    def current(self, layer: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
        """The FusedLayer for the layer as it now is; None if it is no longer transformers' own."""
        fused = self.fused
        if fused is None or (device, dtype) != self._made_for or not fused.is_current(layer):
            self._made_for, architecture = (device, dtype), architecture_of(layer)
            kind = kind_for(device)
            kind = AROUND_A_MIXER[kind] if _has_mixer(layer) else kind
            fused = self.fused = architecture and kind(layer, architecture, dtype)  # type: ignore[assignment]
        return fused

    def fused_for(self, layer: Any, x: Tensor, options: dict[str, Any]) -> FusedLayer | None:
        device = x.device
        if x.is_meta or x.dtype not in FLOAT_DTYPES or torch.is_autocast_enabled(device.type):
            return None
        # Only the mask function of attn_implementation="torchqkern" gives a mask a pattern.
        has_pattern = getattr(options.get("attention_mask"), "pattern", None) is not None
        if layer.training or not (has_pattern or type(self.fused) in _MIXERS or _has_mixer(layer)):
            return None
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            warnings.warn(
                "the layers of optimize_ run only under torch.no_grad() or torch.inference_mode(); "
                "this call takes the slower ones, which give gradients",
                stacklevel=1,
            )
            return None
        if not options.keys() >= _NEEDED or any(GLOBAL_HOOKS) or options.get("output_attentions"):
            return None
        fused = self.current(layer, device, x.dtype)
        if fused is None or fused.obstacle is not None:
            return None
        if not (
            has_pattern or (type(fused) in _MIXERS and fused.config._attn_implementation == NAME)
        ):
            return None
        return None if fused.may_record and _records(fused.config, options) else fused

    def __call__(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        layer = self.owner()
        if not is_compiling():
            fused = self.fused_for(layer, hidden_states, options)
            if isinstance(fused, MixerLayer) and not args:
                return fused.run_around(hidden_states, options)
            if fused is not None and (not args or fused.kind.finish is not None):
                mask, angles = options.pop("attention_mask"), options.pop("position_embeddings")
                y = fused.run(hidden_states, angles, mask.pattern, options.pop("cache"), options)
                finish = fused.kind.finish
                return y if finish is None else finish(layer, y, *args, **options)
            self.fused = None  # which may hold weights that the layer has since given up
        return type(layer).forward(layer, hidden_states, *args, **options)  # type: ignore[no-any-return]


class Forgetting(Override):
    """A layer that is moved or cast gives up its old weights at once, and not at its next call."""

    name = "_apply"

    def __call__(self, *args: Any, **options: Any) -> Any:
        if isinstance(forward := vars(self.owner()).get("forward"), FusedForward):
            forward.fused = None
        return self.original(*args, **options)
