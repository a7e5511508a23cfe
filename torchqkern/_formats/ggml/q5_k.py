"""weight = d * s * q - m * t

| d: FP16 | m: FP16 | 8 s and 8 t, 6 bits each | 256 fifth bits of q | 256 nibbles |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=13,
    block=256,
    block_bits=8 * 176,
    exponents=halves(0, 2),
    fallback="q5_1",
    encoder=Encoder(63 * LARGEST_HALF, range(32), insets=Sweep(-0.35, 0.35, 3)),
)
