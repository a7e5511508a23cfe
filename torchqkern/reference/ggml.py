"""The block formats of ggml (github.com/ggml-org/ggml), decoded.

In all of them a weight is `scale * code - minimum`, in FP32, where a group of weights
shares the scale and the minimum. Each function takes uint8 blocks (..., bytes in a block) and
gives (codes, scales, minimums); its `split` lists the fields of a block, in bytes.

The kernels are checked against this, so it takes only a block's size and the rows of a codebook
from the descriptions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchqkern._formats import Format, lookup

Parts = tuple[Tensor, Tensor, Tensor | None]
Decoder = Callable[[Tensor], Parts]

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ2_VALUES = (8, 25, 43)
IQ3_XXS_VALUES = (4, 12, 20, 28, 36, 44, 52, 62)
TWICE_E2M1_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_DECODERS: dict[str, Decoder] = {}


def _decoder(function: Decoder) -> Decoder:
    """Marks the function that decodes the format of its name."""
    _DECODERS[function.__name__] = function
    return function


def _half(field: Tensor) -> Tensor:
    """Two bytes as one little-endian FP16."""
    low, high = field[..., :1], field[..., 1:].view(torch.int8)
    return (high.short() * 256 + low).view(torch.float16).float()


def _bits(field: Tensor, width: int, run: int) -> Tensor:
    """Splits bytes into numbers of `width` bits.

    Each `run` bytes give the lowest bits of all of them, then the next lowest, and so on.
    """
    shifts = torch.arange(0, 8, width, device=field.device)[:, None]
    runs = field.unflatten(-1, (field.shape[-1] // run, 1, run))
    return (runs >> shifts & (1 << width) - 1).flatten(-3)


def _look_up(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes]


def _numbers(field: Tensor, *widths: int) -> list[Tensor]:
    """Cuts bytes into records of little-endian numbers. Gives each kind as (..., records)."""
    bits = _bits(field, 1, 1).unflatten(-1, (8 * field.shape[-1] // sum(widths), sum(widths)))
    return [
        (number << torch.arange(number.shape[-1], device=field.device)).sum(-1)
        for number in bits.split(list(widths), -1)
    ]


def _digits(format: str, indices: Tensor) -> Tensor:
    """The rows of a format's codebook, end to end."""
    codebook = lookup(format).codebook
    assert codebook is not None
    return torch.tensor(codebook.rows, device=indices.device)[indices.long()].flatten(-2)


def _signs(minus: Tensor, stored: int = 8) -> Tensor:
    """±1 for each bit. After seven, an eighth makes the count of minus signs even."""
    bits = _bits(minus[..., None], 1, 1)
    if stored == 7:
        bits = torch.cat([bits[..., :7], bits.sum(-1, keepdim=True) % 2], -1)
    return 1 - 2 * bits.flatten(-2)


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    *sevens, scales = _numbers(words, 7, 7, 7, 7, 4)
    return _signs(torch.stack(sevens, -1).flatten(-2), 7), scales


def _trits(field: Tensor, count: int) -> Tensor:
    """The first digit in base 3 of each byte / 256, then the second, and so on."""
    return torch.cat([field.long() * 3 ** (n + 1) // 256 % 3 for n in range(count)], -1)


def _scales_and_minimums(field: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and eight 6-bit minimums in twelve bytes.

    The first four of each fill the low bits of a byte. The last four have their low nibbles in
    the last four bytes, and their top two bits above the first four.
    """
    scales, minimums, nibbles = field.split(4, -1)
    return (
        torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], -1),
        torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], -1),
    )


@_decoder
def q4_0(block: Tensor) -> Parts:
    d, codes = block.split([2, 16], -1)
    return _bits(codes, 4, 16) - 8, _half(d), None


@_decoder
def q4_1(block: Tensor) -> Parts:
    d, offset, codes = block.split([2, 2, 16], -1)
    return _bits(codes, 4, 16), _half(d), -_half(offset)


@_decoder
def q5_0(block: Tensor) -> Parts:
    d, high, low = block.split([2, 4, 16], -1)
    return _bits(low, 4, 16) + 16 * _bits(high, 1, 1) - 16, _half(d), None


@_decoder
def q5_1(block: Tensor) -> Parts:
    d, offset, high, low = block.split([2, 2, 4, 16], -1)
    return _bits(low, 4, 16) + 16 * _bits(high, 1, 1), _half(d), -_half(offset)


@_decoder
def q8_0(block: Tensor) -> Parts:
    d, codes = block.split([2, 32], -1)
    return codes.view(torch.int8), _half(d), None


@_decoder
def iq4_nl(block: Tensor) -> Parts:
    d, codes = block.split([2, 16], -1)
    return _look_up(IQ4_VALUES, _bits(codes, 4, 16)), _half(d), None


@_decoder
def mxfp4(block: Tensor) -> Parts:
    exponent, codes = block.split([1, 16], -1)
    half_scale = _look_up(tuple(2.0 ** (e - 128) for e in range(256)), exponent.long())
    return _look_up(TWICE_E2M1_VALUES, _bits(codes, 4, 16)), half_scale, None


@_decoder
def q2_k(block: Tensor) -> Parts:
    nibbles, codes, d, d_min = block.split([16, 64, 2, 2], -1)
    return _bits(codes, 2, 32), _half(d) * (nibbles & 15), _half(d_min) * (nibbles >> 4)


@_decoder
def q3_k(block: Tensor) -> Parts:
    high, low, scales_low, scales_high, d = block.split([32, 64, 8, 4, 2], -1)
    scales = _bits(scales_low, 4, 8) + 16 * _bits(scales_high, 2, 4) - 32
    return _bits(low, 2, 32) + 4 * _bits(high, 1, 32) - 4, _half(d) * scales, None


@_decoder
def q4_k(block: Tensor) -> Parts:
    d, d_min, sixes, codes = block.split([2, 2, 12, 128], -1)
    scales, minimums = _scales_and_minimums(sixes)
    return _bits(codes, 4, 32), _half(d) * scales, _half(d_min) * minimums


@_decoder
def q5_k(block: Tensor) -> Parts:
    head, high, low = block.split([16, 32, 128], -1)
    codes, scales, minimums = q4_k(torch.cat([head, low], -1))
    return codes + 16 * _bits(high, 1, 32), scales, minimums


@_decoder
def q6_k(block: Tensor) -> Parts:
    low, high, scales, d = block.split([128, 64, 16, 2], -1)
    codes = _bits(low, 4, 64) + 16 * _bits(high, 2, 32) - 32
    return codes, _half(d) * scales.view(torch.int8), None


@_decoder
def iq4_xs(block: Tensor) -> Parts:
    d, scales_high, scales_low, codes = block.split([2, 2, 4, 128], -1)
    scales = _bits(scales_low, 4, 1) + 16 * _bits(scales_high, 2, 1) - 32
    return _look_up(IQ4_VALUES, _bits(codes, 4, 16)), _half(d) * scales, None


@_decoder
def iq2_xxs(block: Tensor) -> Parts:
    d, groups = block.split([2, 64], -1)
    indices, words = (part.flatten(-2) for part in groups.unflatten(-1, (8, 8)).split(4, -1))
    signs, scales = _signs_and_scales(words)
    codes = signs * _look_up(IQ2_VALUES, _digits("iq2_xxs", indices))
    return codes, _half(d) * (2 * scales + 1) / 8, None


@_decoder
def iq2_xs(block: Tensor) -> Parts:
    d, pairs, scales = block.split([2, 64, 8], -1)
    indices, minus = _numbers(pairs, 9, 7)
    codes = _signs(minus, 7) * _look_up(IQ2_VALUES, _digits("iq2_xs", indices))
    return codes, _half(d) * (2 * _bits(scales, 4, 1) + 1) / 8, None


@_decoder
def iq2_s(block: Tensor) -> Parts:
    d, low, minus, high, scales = block.split([2, 32, 32, 8, 8], -1)
    codes = _signs(minus) * _look_up(IQ2_VALUES, _digits("iq2_s", low + 256 * _bits(high, 2, 1)))
    return codes, _half(d) * (2 * _bits(scales, 4, 1) + 1) / 8, None


@_decoder
def iq3_xxs(block: Tensor) -> Parts:
    d, indices, words = block.split([2, 64, 32], -1)
    signs, scales = _signs_and_scales(words)
    codes = signs * _look_up(IQ3_XXS_VALUES, _digits("iq3_xxs", indices))
    return codes, _half(d) * (2 * scales + 1) / 4, None


@_decoder
def iq3_s(block: Tensor) -> Parts:
    d, low, high, minus, scales = block.split([2, 64, 8, 32, 4], -1)
    codes = _signs(minus) * (2 * _digits("iq3_s", low + 256 * _bits(high, 1, 1)) + 1)
    return codes, _half(d) * (2 * _bits(scales, 4, 1) + 1), None


@_decoder
def iq1_s(block: Tensor) -> Parts:
    d, low, words = block.split([2, 32, 16], -1)
    *high, scales, minus = _numbers(words, 3, 3, 3, 3, 3, 1)
    digits = _digits("iq1_s", low + 256 * torch.stack(high, -1).flatten(-2))
    eighths = 8 * (digits - 1) + (1 - 2 * minus).repeat_interleave(32, -1)
    return eighths, _half(d) * (2 * scales + 1) / 8, None


@_decoder
def iq1_m(block: Tensor) -> Parts:
    low, nibbles, words = block.split([32, 16, 8], -1)
    high, minus = _numbers(nibbles, 3, 1)
    *scales, d = _numbers(words, 3, 3, 3, 3, 4)
    unit = _half((d[..., ::2] + 16 * d[..., 1::2]).byte())
    digits = _digits("iq1_m", low + 256 * high)
    eighths = 8 * (digits - 1) + (1 - 2 * minus).repeat_interleave(8, -1)
    return eighths, unit * (2 * torch.stack(scales, -1).flatten(-2) + 1) / 8, None


@_decoder
def tq1_0(block: Tensor) -> Parts:
    first, second, last, d = block.split([32, 16, 4, 2], -1)
    return torch.cat([_trits(first, 5), _trits(second, 5), _trits(last, 4)], -1) - 1, _half(d), None


@_decoder
def tq2_0(block: Tensor) -> Parts:
    codes, d = block.split([64, 2], -1)
    return _bits(codes, 2, 32) - 1, _half(d), None


@_decoder
def nvfp4(block: Tensor) -> Parts:
    scales, codes = block.split([4, 32], -1)
    mantissas, exponents, _ = _numbers(scales, 3, 4, 1)
    values = torch.where(exponents > 0, (8 + mantissas) << exponents, 2 * mantissas) / 2**10
    return _look_up(TWICE_E2M1_VALUES, _bits(codes, 4, 8)), values * (scales != 0x7F) / 2, None


def decode(data: Tensor, format: Format) -> Tensor:
    """Less any scales of whole rows."""
    block_bytes = format.row_bytes(format.block)
    blocks = data.unflatten(-1, (data.shape[-1] // block_bytes, block_bytes))
    codes, scales, minimums = _DECODERS[format.name](blocks)
    groups = scales.shape[-1]
    values = scales[..., None] * codes.unflatten(-1, (groups, format.block // groups))
    return (values if minimums is None else values - minimums[..., None]).flatten(-3)
