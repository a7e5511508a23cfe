"""weight = 2 ** (e - 128) * TWICE_E2M1[q]

| e: 1 byte | 32 nibbles q |
"""

from ..description import LARGEST_FLOAT, Description, Encoder, Exponent, Table

TWICE_E2M1 = Table("kTwiceE2m1", (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))

DESCRIPTION = Description(
    number=39,
    block=32,
    block_bits=8 * 17,
    exponents=(Exponent(range(8)),),
    tables=(TWICE_E2M1,),
    encoder=Encoder(LARGEST_FLOAT),
)
