"""Inputs for the MoE ops, and their result in float64."""

import torch
from support import canonical, sample_weight

from torchqkern import reference


def gaussian(format, *shape):
    """Experts that keep their input's scale."""
    return sample_weight(torch.randn(shape) / shape[-1] ** 0.5, format)


def routing(tokens, experts=4, top_k=2):
    """Skewed ids with some -1, and their weights, which for those are NaN."""
    ids = (torch.rand(tokens, top_k).square() * (experts + 1)).long() - 1
    ids[:1, 0] = experts - 1
    return ids, (torch.rand(tokens, top_k) + 0.1).masked_fill(ids == -1, torch.nan)


def expected_ffn(x, gate_up, down, ids, router, **options):
    gate, up = map(canonical, gate_up) if isinstance(gate_up, tuple) else (canonical(gate_up), None)
    return reference.moe_ffn(x.double(), ids, router, gate, up, canonical(down), **options)
