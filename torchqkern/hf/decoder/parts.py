"""A decoder layer's weights and settings, as the structs of csrc/cpu/layer/parts.h.

An op takes a list of tensors and one struct, which costs less to pass than fifty arguments. A
struct names a tensor by its place in the list, counted from 1, so that a part left out is all 0.
"""

from ctypes import Structure, c_char, c_double, c_int64
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._architectures.layer import Mixture, Mlp, Norm, activation_of
from torchqkern._formats import GGML
from torchqkern.hf.decoder.reader import Reader
from torchqkern.nn import QuantLinear
from torchqkern.nn.experts import TransformersExperts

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


class NotNative(Exception):
    """A part of the layer has to be called as a module."""


class Parts:
    """Makes the parts of one call, and lists the tensors that they name."""

    def __init__(self, read: Reader) -> None:
        self.read = read
        self.tensors: list[Tensor] = []

    def arguments(self, whole: Structure) -> Arguments:
        return self.tensors, torch.frombuffer(bytearray(whole), dtype=torch.uint8)

    def _listed(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors)

    def _plain(self, tensor: Tensor) -> int:
        if type(tensor) not in (Tensor, nn.Parameter):
            raise NotNative
        return self._listed(tensor)

    def norm(self, module: nn.Module | None, norm: Norm | None) -> NormPart:
        if module is None or norm is None:
            return NormPart()
        weight = self._plain(self.read(module, "weight"))
        return NormPart(weight, self.read(module, norm.eps), norm.offset)

    def matrix(self, module: nn.Module, name: str = "weight") -> MatrixPart:
        read = self.read
        if read.hooks(module) or type(module) not in (QuantLinear, TransformersExperts):
            raise NotNative
        weight, activations = read(module, name), read(module, "activations")
        if activations not in (None, "int8", "float"):
            raise NotNative
        (format, rows, columns), bias = weight._description, read(module, "bias")
        return MatrixPart(
            packed=self._listed(read(weight, "_packed")),
            scales=self._listed(weight._scales),  # replaced only together
            bias=0 if bias is None else self._plain(bias),
            rows=rows,
            columns=columns,
            is_int8=activations == "int8" if activations else format in GGML,
            format=format.encode(),
        )

    def feed_forward(self, block: nn.Module, kind: Mlp | Mixture) -> FeedForwardPart:
        read = self.read
        if isinstance(kind, Mlp):
            part = FeedForwardPart(experts=1, top_k=1)
            read.state(function := read(block, kind.activation))
            activation = activation_of(function)
            matrices = [self.matrix(read(block, name)) for name in (*kind.projections, kind.down)]
            has_extras = any(matrix.bias for matrix in matrices)
        else:
            router, experts = read(block, kind.router.module), read(block, kind.experts)
            normalize = kind.router.normalize
            part = FeedForwardPart(
                router=self._plain(read(router, "weight")),
                experts=read(experts, "num_experts", 1),
                top_k=read(router, kind.router.top_k),
                renormalizes=normalize is True or bool(read(router, normalize)),
            )
            activation = read(experts, "activation")
            names = [n for n in ("gate_up", "gate", "up", "down") if read(experts, n) is not None]
            matrices = [self.matrix(experts, name) for name in names]
            biases = read(experts, "gate_up_bias"), read(experts, "down_bias")
            has_extras = kind.shared is not None or any(bias is not None for bias in biases)
        if activation not in ("silu", "gelu_tanh") or has_extras:
            raise NotNative
        part.is_gelu, part.gate, part.down = activation == "gelu_tanh", matrices[0], matrices[-1]
        if len(matrices) == 3:
            part.up = matrices[1]
        return part
