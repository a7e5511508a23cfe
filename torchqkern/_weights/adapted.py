"""moe_ffn with an adapter's updates. They meet the tokens, so no expert's weight is expanded."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._weights.moe import moe_matmul
from torchqkern._weights.rearranged import Rearranged
from torchqkern.reference.moe import activate

_GATHERED_ELEMENTS = 1 << 22  # up to which each pair gets a copy of its expert's factors


def _pair_by_pair(x: Tensor, ids: Tensor, chain: Sequence[Tensor]) -> Tensor:
    """With no trip to the host, so that a graph can hold it."""
    for stack in chain:
        x = torch.bmm(stack[ids], x.unsqueeze(-1)).squeeze(-1)
    return x


def _expert_by_expert(x: Tensor, ids: Tensor, chain: Sequence[Tensor]) -> Tensor:
    order = ids.argsort(stable=True)
    groups = x[order].split(ids.bincount(minlength=len(chain[0])).tolist())
    for stack in chain:
        groups = tuple(map(F.linear, groups, stack.unbind()))
    return torch.cat(groups)[order.argsort()]


def _projected(
    x: Tensor, weight: Rearranged, bias: Tensor | None, ids: Tensor, activations: str | None
) -> Tensor:
    """x: (tokens, K) or (tokens, top_k, K), to (tokens, top_k, N)."""
    y = torch.cat([moe_matmul(x, part, ids, activations=activations) for part in weight.parts], -1)
    experts = ids.clamp(min=0).long()  # what a pair with no expert gets is dropped at the end
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    for update in weight.updates:
        chain = [stack.to(x.device, x.dtype) for stack in update.chain(weight.arrangement)]
        is_small = ids.numel() * sum(stack[0].numel() for stack in chain) <= _GATHERED_ELEMENTS
        route = _pair_by_pair if is_small or is_captured else _expert_by_expert
        pairs = (x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)).flatten(0, 1)
        y = y.add(route(pairs, experts.flatten(), chain).view(y.shape), alpha=update.scale)
    return y if bias is None else y + bias[experts].to(y.dtype)


def adapted_ffn(
    x: Tensor,
    gate_up: Rearranged,
    down: Rearranged,
    expert_ids: Tensor,
    router_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gating: tuple[str, float, float],
    activations: str | None,
) -> Tensor:
    home, device = x.device, down.device  # which differ for experts that are kept on the CPU
    x, ids, router_weights = x.to(device), expert_ids.to(device), router_weights.to(device)
    inner = activate(_projected(x, gate_up, gate_up_bias, ids, activations), *gating)
    outputs = _projected(inner, down, down_bias, ids, activations)
    weights = torch.where(ids == -1, 0, router_weights.float())
    return (weights[..., None] * outputs).sum(1).to(home, outputs.dtype)
