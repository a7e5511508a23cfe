"""Weights to check kernels on, which need no encoder."""

import torch
from torch import Tensor

from .table import lookup


def with_usual_bytes(data: Tensor, format: str) -> Tensor:
    """The same weights, as GGML would write them."""
    if not (usual := lookup(format).usual_bytes):
        return data
    places = torch.arange(data.shape[-1]) % len(usual)
    return torch.tensor(usual, dtype=torch.uint8)[places, data.long()]


def random_canonical(
    format: str, *shape: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """(data, scales) of random bits, so that every code occurs, with moderate finite scales."""
    spec = lookup(format)
    *rows, in_features = shape
    row_bytes = spec.row_bytes(in_features)
    data = torch.randint(256, (*rows, row_bytes), generator=generator, dtype=torch.uint8)
    if spec.is_fpx:
        if unused := -in_features * spec.block_bits % 8:
            data[..., -1] >>= unused
        return data, (torch.rand(rows, generator=generator, dtype=torch.float32) + 0.5) / 16

    blocks = data.view(*rows, in_features // spec.block, spec.row_bytes(spec.block))
    for exponent in spec.exponents:
        # As of normal numbers over 1,024, a few of which are subnormal in FP16.
        sizes = torch.randn(blocks.shape[:-1], generator=generator, dtype=torch.float32) / 1024
        biased = (sizes.frexp().exponent - 1 + exponent.bias).clamp(min=0).byte()
        for index, bit in enumerate(exponent.bits):
            byte = blocks[..., bit // 8]
            byte ^= ((byte >> bit % 8 ^ biased >> index) & 1) << bit % 8
    data = with_usual_bytes(data, format)
    if spec.has_row_scales:
        return data, (torch.rand(rows, generator=generator, dtype=torch.float32) + 0.5) / 4096
    return data, torch.empty(*rows[:-1], 0, dtype=torch.float32)
