"""The ops as the CPU library defines them, for the Python that implements or wraps them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchqkern._backends.cpu  # noqa: F401
from torchqkern.reference.moe import ALPHA, LIMIT

ops = torch.ops.torchqkern
# Under each op's name, its argument checks alone: those of csrc/common, for tensors on any device.
checks = torch.ops._torchqkern_checks


class FfnArguments(NamedTuple):
    """moe_ffn's schema."""

    x: Tensor
    expert_ids: Tensor
    router_weights: Tensor
    gate: Tensor
    gate_scales: Tensor
    gate_format: str
    up: Tensor | None
    up_scales: Tensor | None
    up_format: str | None
    down: Tensor
    down_scales: Tensor
    down_format: str
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    intermediate_size: int
    activation: str = "silu"
    alpha: float = ALPHA
    limit: float = LIMIT
    activations: str | None = None

    def weights(self) -> list[tuple[Any, ...]]:
        """Each weight as moe_matmul takes it: gate and up, fused or apart, then down."""
        hidden, inner = self.x.shape[-1], self.intermediate_size
        gate = (self.gate, self.gate_scales, self.gate_format)
        down = (self.down, self.down_scales, self.down_format, hidden, inner)
        if self.up is None:
            return [(*gate, 2 * inner, hidden), down]
        up = (self.up, self.up_scales, self.up_format, inner, hidden)
        return [(*gate, inner, hidden), up, down]
