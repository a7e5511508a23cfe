"""weight = row's scale * s / 2 * TWICE_E2M1[q]

| 4 s: E4M3 with no sign, whose NaN is 0 | 4 groups of 16 nibbles q |

A GGUF file keeps the rows' scale in a tensor of its own, with one number for each matrix.
"""

from ..description import Description
from .mxfp4 import TWICE_E2M1

DESCRIPTION = Description(
    number=40,
    block=64,
    block_bits=8 * 36,
    tables=(TWICE_E2M1,),
    has_row_scales=True,
)
