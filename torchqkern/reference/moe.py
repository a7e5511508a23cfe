"""Mixture of experts. `expert_ids` is (tokens, top_k), and an id of -1 contributes zero."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern.reference.ops import linear

# gpt-oss's constants for clamped_swiglu.
ALPHA, LIMIT = 1.702, 7.0

_GATE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
    "relu": F.relu,
}
ACTIVATIONS = (*_GATE_FUNCTIONS, "clamped_swiglu")

Weight = tuple[Tensor, Tensor, str]  # data, scales, format


def activate(gate_up: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
    """(..., 2 * intermediate), gate first, to (..., intermediate)."""
    gate, up = gate_up.chunk(2, dim=-1)
    if activation != "clamped_swiglu":
        return _GATE_FUNCTIONS[activation](gate) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def moe_matmul(
    x: Tensor,
    expert_ids: Tensor,
    data: Tensor,
    scales: Tensor,
    format: str,
    bias: Tensor | None = None,
) -> Tensor:
    """x (tokens, K) or (tokens, top_k, K), through the experts named, to (tokens, top_k, N)."""
    x = x if x.dim() == 3 else x[:, None].expand(-1, expert_ids.shape[1], -1)
    y = x.new_zeros((*expert_ids.shape, data.shape[1]))
    for expert in expert_ids[expert_ids != -1].unique().tolist():
        if not 0 <= expert < len(data):
            raise ValueError(f"expert_ids must be from -1 to {len(data) - 1}, got {expert}")
        chosen = expert_ids == expert
        own_bias = None if bias is None else bias[expert]
        y[chosen] = linear(x[chosen], data[expert], scales[expert], own_bias, format)
    return y


def moe_ffn(
    x: Tensor,
    expert_ids: Tensor,
    router_weights: Tensor,
    gate: Weight,
    up: Weight | None,
    down: Weight,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = ALPHA,
    limit: float = LIMIT,
) -> Tensor:
    """The weighted sum of each token's experts, in float64 throughout, rounded to x's dtype.

    With `up` None, `gate` holds the gate's rows and then up's.
    """
    parts = [moe_matmul(x.double(), expert_ids, *w) for w in (gate, up) if w is not None]
    gate_up = torch.cat(parts, dim=-1)
    if gate_up_bias is not None:
        gate_up = gate_up + gate_up_bias[expert_ids]
    outputs = moe_matmul(activate(gate_up, activation, alpha, limit), expert_ids, *down, down_bias)
    weights = torch.where(expert_ids == -1, 0, router_weights)
    return (weights[..., None] * outputs).sum(1).to(x.dtype)
