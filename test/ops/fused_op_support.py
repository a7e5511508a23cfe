"""Random calls of the fused products, with their results in float64."""

import torch
from moe_op_support import routing
from support import random_canonical

from torchqkern import reference

ops = torch.ops.torchqkern


class Weight:
    """Random bits, and the size of its values."""

    def __init__(self, format, *shape):
        self.format, self.rows, self.columns = format, *shape[-2:]
        self.data, self.scales = random_canonical(format, *shape)
        self.canonical = self.data, self.scales, format
        values = reference.dequantize(*self.canonical, self.columns)
        self.gain = float(values.square().sum(-1).mean().sqrt().nan_to_num(1).clamp(min=1e-3))

    def packed(self):
        return ops.pack(self.data, self.format, self.columns), self.scales, self.format


class FusedLinear:
    """Its products are about 1, so that an activation is met where it bends."""

    def __init__(
        self, formats, rows, columns, tokens, dtype, norm=False, activation=None, residual=False
    ):
        self.weights = [Weight(f, n, columns) for f, n in zip(formats.split(), rows, strict=True)]
        size = 1 / max(weight.gain for weight in self.weights)
        self.x = (torch.randn(tokens, columns) * size).to(dtype)
        self.biases = [None if i == 1 else torch.randn(n).to(dtype) for i, n in enumerate(rows)]
        self.norm = None, 0.0, 0.0
        if norm:
            self.x = (torch.randn(tokens, columns) * (1 + 3 * torch.rand(tokens, 1))).to(dtype)
            self.norm = (torch.randn(columns) * size).to(dtype), 0.5, size
        earlier = torch.randn(tokens, sum(rows) // (2 if activation else 1)).to(dtype)
        self.epilogue = activation, *((earlier, 0.75) if residual else (None, 1.0))

    def arguments(self):
        packed, scales, formats = map(list, zip(*(w.packed() for w in self.weights), strict=True))
        sizes = [weight.rows for weight in self.weights], self.x.shape[-1]
        weights = packed, scales, self.biases, " ".join(formats), *sizes
        return self.x, *weights, *self.norm, *self.epilogue, "float"

    def run(self):
        return ops.fused_linear(*self.arguments())

    def expected(self):
        weights = [weight.canonical for weight in self.weights]
        return reference.fused_linear(
            self.x.double(), weights, self.biases, *self.norm, *self.epilogue
        )


class FusedMoe:
    """`formats` are those of gate, up and down, or of gate and up in one weight, and down."""

    def __init__(
        self, formats, hidden, inner, tokens, dtype, experts=4, top_k=2, activation="silu"
    ):
        *first, last = formats.split()
        self.first = [Weight(f, experts, 2 * inner // len(first), hidden) for f in first]
        self.down, self.activation = Weight(last, experts, hidden, inner), activation
        self.x = (torch.randn(tokens, hidden) / max(w.gain for w in self.first)).to(dtype)
        self.routing = routing(tokens, experts, top_k)

        def like_outputs(rows):
            return (torch.randn(rows, hidden) * self.down.gain).to(dtype)

        self.biases = torch.randn(experts, 2 * inner).to(dtype), like_outputs(experts)
        self.epilogue = {"residual": like_outputs(tokens), "residual_scale": 0.75}
        self.epilogue |= {"shared": like_outputs(tokens), "shared_weight": torch.rand(tokens)}

    def arguments(self):
        gate, up = [*(weight.packed() for weight in self.first), (None,) * 3][:2]
        weights = *gate, *up, *self.down.packed(), *self.biases, self.down.columns
        gating = self.activation, 1.702, 7.0
        return self.x, *self.routing, *weights, *gating, "float", *self.epilogue.values()

    def run(self):
        return ops.fused_moe_ffn(*self.arguments())

    def expected(self):
        gate, up = [*(weight.canonical for weight in self.first), None][:2]
        weights = gate, up, self.down.canonical, *self.biases
        return reference.fused_moe_ffn(
            self.x.double(), *self.routing, *weights, self.activation, **self.epilogue
        )
