"""optimize_, and its report."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from torchqkern._architectures import ARCHITECTURES
from torchqkern.hf._attention import NAME
from torchqkern.hf._generate import speed_up_generate
from torchqkern.hf.decoder.forward import Forgetting, FusedForward
from torchqkern.hf.decoder.latent import LatentForward


@dataclass(frozen=True)
class LayerReport:
    name: str
    fused: bool
    note: str  # why it is not fused, or which of its parts are not; else empty


@dataclass(frozen=True)
class OptimizeReport:
    """How each decoder layer runs, as the model was when optimize_ was called."""

    layers: list[LayerReport]

    def __str__(self) -> str:
        alike: dict[tuple[bool, str], list[str]] = {}
        for layer in self.layers:
            alike.setdefault((layer.fused, layer.note), []).append(layer.name)
        lines = [f"{sum(layer.fused for layer in self.layers)} of {len(self.layers)} layers fused"]
        for (fused, note), names in alike.items():
            if note:
                more = f" and {len(names) - 1} more" * (len(names) > 1)
                lines.append(f"  {names[0]}{more}: {'' if fused else 'not fused, since '}{note}")
        return "\n".join(lines)


def _fuse(name: str, layer: nn.Module, model: Any) -> LayerReport:
    if not FusedForward.install(layer):
        return LayerReport(name, False, "another library has wrapped its forward")
    Forgetting.install(layer)
    forward: Any = layer.forward
    fused = forward.current(layer, model.device, model.dtype)
    return LayerReport(name, fused.obstacle is None, fused.obstacle or "; ".join(fused.notes))


def optimize_(model: nn.Module) -> OptimizeReport:
    """Makes a transformers model faster, in place, for calls that need no gradients.

    Its attention becomes attn_implementation="torchqkern", and each decoder layer runs as a few
    fused calls, on whatever device it is. `generate` takes a QuantCache in the model's dtype, and
    on CUDA replays one graph for each token. The state dict is unchanged.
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
    model.set_attn_implementation(NAME)  # type: ignore[operator]
    for module in model.modules():
        speed_up_generate(module)
        if architecture.latent_class and architecture.class_of(module) == architecture.latent_class:
            LatentForward.install(module)
    return OptimizeReport([_fuse(name, layer, model) for name, layer in layers.items()])
