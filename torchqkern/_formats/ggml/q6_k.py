"""weight = d * s * (q - 32)

| 256 nibbles of q | 256 high 2 bits | 16 signed bytes s | d: FP16 |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=14,
    block=256,
    block_bits=8 * 210,
    exponents=halves(208),
    fallback="q8_0",
    encoder=Encoder(127 * 32 * LARGEST_HALF, range(-32, 32), below=Sweep(-32.4, 0.4, 14), group=16),
)
