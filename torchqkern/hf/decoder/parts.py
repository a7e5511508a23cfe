"""A decoder layer's weights and settings, as the structs of csrc/cpu/layer/parts.h.

An op takes a list of tensors and one struct, which costs less to pass than fifty arguments. A
struct names a tensor by its place in the list, counted from 1, so that a part left out is all 0.
"""

from ctypes import Structure, c_char, c_double, c_int64
from typing import Any

import torch
from torch import Tensor

from torchqkern.hf.decoder.reader import Matrix, NormWeights

Arguments = tuple[list[Tensor], Tensor]


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class NormPart(Structure):
    _fields_ = [("weight", c_int64), *_fields(c_double, "epsilon offset")]


class MatrixPart(Structure):
    _fields_ = [
        *_fields(c_int64, "packed scales bias rows columns is_int8"),
        ("format", c_char * 16),
    ]


class FeedForwardPart(Structure):
    _fields_ = [
        *_fields(MatrixPart, "gate up down"),
        *_fields(c_int64, "is_gelu router experts top_k renormalizes"),
    ]


class BeforeAttention(Structure):
    _fields_ = [
        *_fields(c_int64, "head_dim query_width kv_width"),
        *_fields(NormPart, "norm query_norm key_norm"),
        *_fields(MatrixPart, "query key value"),
    ]


class AfterAttention(Structure):
    _fields_ = [
        ("residual_scale", c_double),
        ("output", MatrixPart),
        *_fields(NormPart, "after_attention before_feed_forward after_feed_forward"),
        ("feed_forward", FeedForwardPart),
    ]


class CachePart(Structure):
    _fields_ = [
        *_fields(c_int64, "keys values balance mask"),
        *_fields(c_int64, "key_rotation value_rotation first at is_causal window"),
        *_fields(c_double, "scale softcap"),
        *_fields(c_char * 16, "key_format value_format"),
    ]


class WholeLayer(Structure):
    _fields_ = [
        ("before", BeforeAttention),
        ("after", AfterAttention),
        ("cache", CachePart),
        *_fields(c_int64, "cos sin tensors"),
    ]


class Parts:
    """Makes the parts of one call, and lists the tensors that they name."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def arguments(self, whole: Structure) -> Arguments:
        return self.tensors, torch.frombuffer(bytearray(whole), dtype=torch.uint8)

    def listed(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self.tensors.append(tensor)
        return len(self.tensors)

    def norm(self, norm: NormWeights | None) -> NormPart:
        return NormPart() if norm is None else NormPart(self.listed(norm.weight), *norm[1:])

    def matrix(self, matrix: Matrix) -> MatrixPart:
        scales = matrix.scales if matrix.scales.numel() else None
        tensors = map(self.listed, (matrix.packed, scales, matrix.bias))
        sizes = matrix.rows, matrix.columns
        return MatrixPart(*tensors, *sizes, matrix.is_int8_on_the_cpu, matrix.format.encode())
