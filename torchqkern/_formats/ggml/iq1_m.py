"""As iq1_s, with a sign for each 8 weights and an s for each 16.

| 32 indices: low bytes | 32 of (their high 3 bits | a sign) |
| 4 of (4 s: 3 bits each | a nibble of d: FP16) |
"""

from ..description import Description, Exponent
from .iq1_s import CODEBOOK, LEVELS

DESCRIPTION = Description(
    number=29,
    block=256,
    block_bits=8 * 56,
    exponents=(Exponent([8 * 48 + bit // 4 * 16 + 12 + bit % 4 for bit in range(10, 15)]),),
    tables=(LEVELS,),
    codebook=CODEBOOK,
    cuda_tile_padding=8,  # its scales take 4 bits
)
