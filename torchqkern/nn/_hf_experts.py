"""Reads a module that implements transformers' experts interface, without importing transformers.

The interface (`use_experts_implementation`) marks such a module with flags for its layout, and
gives it an `_apply_gate` that turns the gate and up projections into the input of `down_proj`.
Llama 4's experts are from before it, and are known by their class.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._weights.moe import gate_options
from torchqkern.nn.experts import Llama4Experts, QuantExperts, TransformersExperts
from torchqkern.reference.moe import ACTIVATIONS, activate

_MARKS = ("_apply_gate", "has_gate", "has_bias", "is_transposed", "down_proj")
_WEIGHTS = {"gate_up_proj", "down_proj"}
_BIASES = {"gate_up_proj_bias", "down_proj_bias"}
_LLAMA4 = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts"
_LLAMA4_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": True}


def _is_llama4(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__qualname__) == _LLAMA4


def has_interface(module: nn.Module) -> bool:
    return all(hasattr(module, mark) for mark in _MARKS)


def is_experts(module: nn.Module) -> bool:
    return has_interface(module) or _is_llama4(module)


def flag(module: Any, name: str) -> bool:
    return _LLAMA4_FLAGS[name] if _is_llama4(module) else getattr(module, name)  # type: ignore[no-any-return]


def _gated(module: Any, gate_up: Tensor) -> Any:
    if not _is_llama4(module):
        return module._apply_gate(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _gate_first(module: Any, tensor: Tensor) -> Tensor:
    """`tensor`, with the gate's entries before up's along its second dimension."""
    if getattr(module, "is_concatenated", True):
        return tensor
    return torch.cat([tensor[:, ::2], tensor[:, 1::2]], dim=1)


def shapes(module: Any) -> dict[str, tuple[int, int, int]]:
    """The shapes of the weights in QuantExperts' layout."""
    experts, hidden, inner = (
        module.down_proj.mT if flag(module, "is_transposed") else module.down_proj
    ).shape
    return {"gate_up": (experts, 2 * inner, hidden), "down": (experts, hidden, inner)}


def arranged(module: Any, name: str, tensor: Tensor) -> Tensor:
    """A value of the module's parameter `name`, in QuantExperts' layout."""
    tensor = tensor.mT if flag(module, "is_transposed") and name in _WEIGHTS else tensor
    return _gate_first(module, tensor) if name.startswith("gate_up") else tensor


def unarranged(module: Any, name: str, tensor: Tensor) -> Tensor:
    """The inverse of `arranged`."""
    if name.startswith("gate_up") and not getattr(module, "is_concatenated", True):
        tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
    return tensor.mT.contiguous() if flag(module, "is_transposed") and name in _WEIGHTS else tensor


def weight(module: Any, name: str) -> Tensor:
    """The float "gate_up" or "down", in QuantExperts' layout."""
    return arranged(module, f"{name}_proj", getattr(module, f"{name}_proj").detach())


def gating(module: Any) -> dict[str, Any] | None:
    """The options that make moe_ffn gate as the module does, if any do.

    They are found by trial, since a model may override the gate without changing its config.
    """
    width = shapes(module)["gate_up"][1]
    shape, generator = (4096 // width + 1, width), torch.Generator().manual_seed(0)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    probe = (3 * noise).sinh()  # dense around zero, with tails past any clamp
    expected = _gated(module, probe.clone())
    for name in ACTIVATIONS:
        keys = ("alpha", "limit") if name == "clamped_swiglu" else ()
        options = {"activation": name, "alpha": None, "limit": None}
        options |= {key: getattr(module, key, None) for key in keys}
        ours = activate(_gate_first(module, probe), *gate_options(**options))  # type: ignore[arg-type]
        if ours.shape == expected.shape and torch.allclose(ours, expected.double(), 1e-5, 1e-6):
            return options
    return None


def obstacle(module: Any) -> str | None:
    """Why QuantExperts cannot stand in for the module, if it cannot."""
    if not flag(module, "has_gate"):
        return "experts without a gate have no kernel"
    state = {name for name, _ in [*module.named_parameters(), *module.named_buffers()]}
    plain = _WEIGHTS | _BIASES if flag(module, "has_bias") else _WEIGHTS
    if state != plain or getattr(module, "has_post_expert_norm", False):
        return "these experts do more than gate, up and down"
    if "forward" in vars(module):
        return "another library has wrapped its forward"
    return None if gating(module) else "its activation has no kernel"


def quantized(module: Any, gate_up: Any, down: Any, **options: Any) -> QuantExperts:
    """The stand-in for the module, given its quantized weights. The options default to its own."""
    if flag(module, "has_bias") and "down_bias" not in options:
        bias = module.gate_up_proj_bias
        reordered = nn.Parameter(_gate_first(module, bias.detach()), bias.requires_grad)
        options |= {"gate_up_bias": reordered, "down_bias": module.down_proj_bias}
    kind = Llama4Experts if _is_llama4(module) else TransformersExperts
    stand_in = kind(gate_up, down, **(gating(module) or {}) | options)
    shared = (vars(stand_in).keys() & vars(module).keys()) - vars(nn.Module()).keys()
    attributes = {name: getattr(module, name) for name in shared}
    stand_in._float_form = type(module), module._modules, tuple(module._parameters), attributes
    return stand_in
