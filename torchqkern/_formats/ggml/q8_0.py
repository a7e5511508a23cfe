"""weight = d * q

| d: FP16 | 32 signed bytes q |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, halves

DESCRIPTION = Description(
    number=8,
    block=32,
    block_bits=8 * 34,
    exponents=halves(0),
    # Never -128, which some GGML kernels cannot negate.
    encoder=Encoder(127 * LARGEST_HALF, range(-127, 128), above=Sweep(127, -0.7, 6)),
    kv=True,
)
