"""weight = d * (q - 1)

| 48 bytes of five q | 4 bytes of four q | d: FP16 |

The q of a byte are the first digits of byte / 256 in base 3.
"""

from ..description import Description, halves


def _least_with_the_same(digits: int) -> tuple[int, ...]:
    return tuple(-(-(byte * 3**digits >> 8) * 256 // 3**digits) for byte in range(256))


DESCRIPTION = Description(
    number=34,
    block=256,
    block_bits=8 * 54,
    exponents=halves(52),
    usual_bytes=48 * (_least_with_the_same(5),)
    + 4 * (_least_with_the_same(4),)
    + 2 * (tuple(range(256)),),
)
