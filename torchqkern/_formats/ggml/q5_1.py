"""weight = d * q + m

| d: FP16 | m: FP16 | 32 fifth bits of q | 32 nibbles |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=7,
    block=32,
    block_bits=8 * 24,
    exponents=halves(0, 2),
    encoder=Encoder(LARGEST_HALF, range(32), insets=Sweep(-0.35, 0.35, 3)),
    kv=True,
)
