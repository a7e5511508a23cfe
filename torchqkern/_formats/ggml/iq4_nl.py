"""weight = d * LEVELS[q]

| d: FP16 | 32 nibbles q |
"""

from ..description import LARGEST_HALF, Description, Encoder, Sweep, Table, halves

LEVELS = Table(
    "kIq4Levels", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)
BELOW, ABOVE = Sweep(-103, -6, 8), Sweep(95, 6, 7)

DESCRIPTION = Description(
    number=20,
    block=32,
    block_bits=8 * 18,
    exponents=halves(0),
    tables=(LEVELS,),
    encoder=Encoder(127 * LARGEST_HALF, LEVELS, below=BELOW, above=ABOVE),
    kv=True,
)
