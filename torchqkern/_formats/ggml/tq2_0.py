"""weight = d * (q - 1)

| 256 2-bit q | d: FP16 |
"""

from ..description import Description, halves

DESCRIPTION = Description(
    number=35,
    block=256,
    block_bits=8 * 66,
    exponents=halves(64),
)
