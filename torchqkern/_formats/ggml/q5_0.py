"""weight = d * (q - 16)

| d: FP16 | 32 fifth bits of q | 32 nibbles |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=6,
    block=32,
    block_bits=8 * 22,
    exponents=halves(0),
    encoder=Encoder(16 * LARGEST_HALF, range(-16, 16), below=Sweep(-14.5, -0.25, 10)),
    kv=True,
)
