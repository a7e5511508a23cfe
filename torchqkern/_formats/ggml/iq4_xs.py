"""weight = d * (s - 32) * LEVELS[q]

| d: FP16 | 8 6-bit s | 256 nibbles q |
"""

from ..description import LARGEST_HALF, Description, Encoder, halves
from .iq4_nl import ABOVE, BELOW, LEVELS

DESCRIPTION = Description(
    number=23,
    block=256,
    block_bits=8 * 136,
    exponents=halves(0),
    tables=(LEVELS,),
    fallback="iq4_nl",
    encoder=Encoder(31 * 127 * LARGEST_HALF, LEVELS, below=BELOW, above=ABOVE),
    cuda_tile_padding=8,  # its 6-bit scales take a byte each
)
