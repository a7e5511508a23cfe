"""FPx: floats of 3 to 7 bits with subnormals, no infinity or NaN, and one FP32 scale a row.

A code reads sign, exponent, mantissa from its top bit. A row is a little-endian bit stream in
which code k takes bits [k * b, (k + 1) * b), padded with zeros to whole bytes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import Format


def magnitudes(format: Format, device: torch.device) -> Tensor:
    """The values of the codes without a sign, which rise with the code."""
    steps = 2**format.mantissa_bits
    bias = 2 ** (format.exponent_bits - 1) - 1
    values = [
        (min(exponent, 1) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**format.exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor(values, dtype=torch.float32, device=device)


def _regroup(fields: Tensor, bits: int, new_bits: int, count: int) -> Tensor:
    """Reads a stream of `bits`-wide fields as `count` fields of `new_bits`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=fields.device)
    stream = (fields[..., None] >> shifts[:bits] & 1).flatten(-2)
    stream = F.pad(stream, (0, 8))[..., : count * new_bits]
    return (stream.unflatten(-1, (count, new_bits)) << shifts[:new_bits]).sum(-1, dtype=torch.uint8)


def decode(data: Tensor, scales: Tensor, format: Format, in_features: int) -> Tensor:
    table = magnitudes(format, data.device)
    codes = _regroup(data, 8, format.block_bits, in_features)
    return torch.cat([table, -table])[codes.long()] * scales[..., None]


def encode(weight: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Scales each row to the format's range, and rounds to nearest, ties to the even code."""
    weight = weight.float().contiguous()
    table = magnitudes(format, weight.device)
    scales = F.pad(weight.abs(), (0, 1)).amax(-1) / table[-1]
    scaled = torch.where(scales[..., None] > 0, weight.abs() / scales[..., None], 0)
    midpoints = (table[:-1] + table[1:]) / 2
    ties_down, ties_up = (torch.bucketize(scaled, midpoints, right=up) for up in (False, True))
    codes = torch.where(ties_down % 2 == 0, ties_down, ties_up) + weight.signbit() * len(table)
    row_bytes = format.row_bytes(weight.shape[-1])
    return _regroup(codes.to(torch.uint8), format.block_bits, 8, row_bytes), scales
