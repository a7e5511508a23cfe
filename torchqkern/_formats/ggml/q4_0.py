"""weight = d * (q - 8)

| d: FP16 | 32 nibbles q |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=2,
    block=32,
    block_bits=8 * 18,
    exponents=halves(0),
    encoder=Encoder(
        8 * LARGEST_HALF, range(-8, 8), below=Sweep(-7, -0.25, 8), above=Sweep(7, 0.4, 2)
    ),
    kv=True,
)
