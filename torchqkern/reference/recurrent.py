"""The steps of a recurrent layer. Each moves its state in place, which takes no gradient.

They compute in the type `wide`. With FP32 there, they are also the ops' composite forms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern.reference.layer import norm

UNIT_EPS = 1e-6


def conv_input(x: Tensor, gated: bool) -> Tensor:
    """What the state holds of x, as (batch, channels, length)."""
    if gated:
        gate, _, x = x.tensor_split(3, -1)
        x = gate * x
    return x.mT


def causal_conv(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    gated: bool,
    *,
    wide: torch.dtype = torch.float64,
) -> Tensor:
    taps = weight.shape[-1]
    inputs = torch.cat([state, conv_input(x, gated)], -1)
    state.copy_(inputs.detach()[..., -taps:])
    windows = inputs.to(wide).unfold(-1, taps, 1)[:, :, 1:]  # (batch, channels, length, taps)
    y = (windows * weight.to(wide)).sum(-1).mT
    y = y if bias is None else y + bias
    y = F.silu(y) if silu else y
    y = y * x.tensor_split(3, -1)[1] if gated else y
    return y.to(x.dtype).contiguous()


def gated_delta(
    qkv: Tensor,
    gate: Tensor,
    write: Tensor,
    step: Tensor,
    state: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    *,
    wide: torch.dtype = torch.float64,
) -> Tensor:
    """The rule of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh), and Qwen's gated norm."""
    _, heads, key_dim, value_dim = state.shape
    both, value = qkv.to(wide).tensor_split([qkv.shape[-1] - heads * value_dim], -1)
    key_heads = both.shape[-1] // (2 * key_dim)
    both = both.unflatten(-1, (2, key_heads, key_dim))
    both = both * (both.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    query, key = both.repeat_interleave(heads // key_heads, -2)[..., None].unbind(2)
    value = value.unflatten(-1, (heads, value_dim))
    decay = (-log_rate.to(wide).exp() * F.softplus(step.to(wide) + step_bias.to(wide))).exp()
    share = write.to(wide).sigmoid()

    memory, outputs = state.to(wide, copy=True), [value[:, :0]]
    for t in range(qkv.shape[1]):
        memory = memory * decay[:, t, :, None, None]
        change = (value[:, t] - (key[:, t] * memory).sum(-2)) * share[:, t, :, None]
        memory = memory + key[:, t] * change[:, :, None]
        outputs.append((query[:, t] * memory).sum(-2)[:, None])
    state.copy_(memory.detach())
    normed = norm(torch.cat(outputs, 1) * key_dim**-0.5, norm_weight, eps, 0).flatten(2)
    return (normed * F.silu(gate.to(wide))).to(qkv.dtype).contiguous()
