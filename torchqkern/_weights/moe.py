"""The functions that compute with a stack of quantized experts."""

from typing import Any

from torch import Tensor

from torchqkern._ops import moe
from torchqkern._weights.linear import not_quantized
from torchqkern._weights.tensor import QuantTensor
from torchqkern.reference.moe import ACTIVATIONS, ALPHA, LIMIT

GateUp = QuantTensor | tuple[QuantTensor, QuantTensor]


def stack_shape(weight: QuantTensor, name: str) -> tuple[int, int, int]:
    """(experts, out_features, in_features), without the cost of a subclass's `.shape`."""
    if not isinstance(weight, QuantTensor):
        raise not_quantized(weight, name)
    if weight._scales.dim() != 2:
        raise ValueError(
            f"{name} must have shape (experts, out_features, in_features), "
            f"got {tuple(weight.shape)}"
        )
    return weight._scales.shape[0], weight._description[1], weight._description[2]


def split_gate_up(gate_up: GateUp) -> dict[str, QuantTensor]:
    if not isinstance(gate_up, (tuple, list)):
        return {"gate_up": gate_up}
    if len(gate_up) != 2:
        raise ValueError(
            f"gate_up must be a QuantTensor or a (gate, up) pair, got {len(gate_up)} items"
        )
    return {"gate": gate_up[0], "up": gate_up[1]}


def ffn_sizes(first: dict[str, QuantTensor], down: QuantTensor) -> tuple[int, int, int]:
    """(experts, hidden, intermediate), once the weights are seen to agree on them."""
    experts, hidden, intermediate = stack_shape(down, "down")
    expected = (experts, 2 * intermediate // len(first), hidden)
    for name, weight in first.items():
        if stack_shape(weight, name) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to match down, of shape {tuple(down.shape)}; "
                f"got {tuple(weight.shape)}"
            )
    return experts, hidden, intermediate


def gate_options(
    activation: str, alpha: float | None, limit: float | None
) -> tuple[str, float, float]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if activation != "clamped_swiglu" and (alpha is not None or limit is not None):
        raise ValueError(f"alpha and limit belong to clamped_swiglu, not to {activation}")
    return activation, ALPHA if alpha is None else alpha, LIMIT if limit is None else limit


def _parts(weight: QuantTensor | None) -> tuple[Any, Any, Any]:
    if weight is None:
        return None, None, None
    return weight._packed, weight._scales, weight._description[0]


def moe_matmul(
    x: Tensor, weight: QuantTensor, expert_ids: Tensor, *, activations: str | None = None
) -> Tensor:
    """Multiplies each token by each of its experts, giving (tokens, top_k, N).

    x: (tokens, K) or (tokens, top_k, K); weight: (experts, N, K); expert_ids: (tokens, top_k),
    where -1 gives zeros.
    """
    _, out_features, in_features = stack_shape(weight, "weight")
    return moe.matmul(x, expert_ids, *_parts(weight), out_features, in_features, activations)


def moe_ffn(
    x: Tensor,
    gate_up: GateUp,
    down: QuantTensor,
    expert_ids: Tensor,
    router_weights: Tensor,
    *,
    activation: str = "silu",
    activations: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
) -> Tensor:
    """For each token, the sum over its experts of router_weight * down(act(gate(x)) * up(x)).

    x: (tokens, H); gate_up: (experts, 2I, H), gate rows first, or a (gate, up) pair;
    down: (experts, H, I); expert_ids, router_weights: (tokens, top_k), where an id of -1
    contributes zero; gate_up_bias: (experts, 2I); down_bias: (experts, H).
    """
    rest = gate_up_bias, down_bias, gate_options(activation, alpha, limit), activations
    return moe.ffn(*ffn_arguments(x, gate_up, down, expert_ids, router_weights, *rest))


def ffn_arguments(
    x: Tensor,
    gate_up: GateUp,
    down: QuantTensor,
    expert_ids: Tensor,
    router_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gating: tuple[str, float, float],
    activations: str | None,
) -> tuple[Any, ...]:
    """Those of the op moe_ffn."""
    first = split_gate_up(gate_up)
    _, hidden, intermediate = ffn_sizes(first, down)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"x must have shape (tokens, {hidden}), got {tuple(x.shape)}")
    return (
        x,
        expert_ids,
        router_weights,
        *_parts(first["gate" if len(first) == 2 else "gate_up"]),
        *_parts(first.get("up")),
        *_parts(down),
        gate_up_bias,
        down_bias,
        intermediate,
        *gating,
        activations,
    )
