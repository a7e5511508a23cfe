"""weight = d * s * q - m * t

| 16 of (s: 4 bits, t: 4 bits) | 256 2-bit q | d: FP16 | m: FP16 |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=10,
    block=256,
    block_bits=8 * 84,
    exponents=halves(80, 82),
    fallback="iq4_nl",
    encoder=Encoder(15 * LARGEST_HALF, range(4), insets=Sweep(0, 0.35, 3), group=16),
)
