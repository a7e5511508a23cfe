"""weight = d * (s - 32) * (q - 4)

| 256 third bits of q | 256 low 2 bits | 16 6-bit s | d: FP16 |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=11,
    block=256,
    block_bits=8 * 110,
    exponents=halves(108),
    fallback="iq4_nl",
    encoder=Encoder(
        31 * 4 * LARGEST_HALF,
        range(-4, 4),
        below=Sweep(-3.1, -0.3, 6),
        above=Sweep(2.8, 0.4, 3),
        group=16,
    ),
)
