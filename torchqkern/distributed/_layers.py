"""Tensor-parallel linear layers and expert-parallel experts, named as in Megatron-LM.

A rank's share of a sum is computed and exchanged in FP32, and the total is rounded once, as it is
in one process. The linear layers are no nn.Linear: an adapter library would wrap one as if its
input and output were whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from torchqkern._backends.cuda import for_widened
from torchqkern._weights.linear import linear
from torchqkern._weights.moe import moe_ffn, stack_shape
from torchqkern._weights.tensor import QuantTensor, check_dtype
from torchqkern.distributed._collectives import Gather, Select, Share, Sum
from torchqkern.distributed._module import ShardedModule
from torchqkern.distributed._split import span
from torchqkern.nn.experts import ExpertsModule, QuantExperts, TransformersExperts
from torchqkern.nn.linear import QuantLinear

if TYPE_CHECKING:
    from torchqkern.distributed._collectives import Group


def _check_class(module: object, name: str, *accepted: type) -> None:
    if type(module) not in accepted:  # a subclass's forward would be lost
        raise TypeError(f"{name} must be a {accepted[0].__name__}, got {type(module).__name__}")


def _result_dtype(x: Tensor) -> torch.dtype:
    check_dtype(x.dtype, "x")
    device = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _widened(value: Tensor | None, dtype: torch.dtype) -> Any:
    """In FP32, with the values that the whole layer's kernel would be given."""
    return None if value is None else value.to(dtype).float()


def _no_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


class _ParallelLinear(ShardedModule):
    _quantized = ("weight",)
    weight: Any
    bias: Tensor | None
    activations: Any

    def __init__(self, layer: QuantLinear, group: Group, sizes: Sequence[int] | None) -> None:
        _check_class(layer, "layer", QuantLinear)
        super().__init__(layer, group, sizes)
        self.in_features, self.out_features = layer.in_features, layer.out_features  # the whole's


class ColumnParallelLinear(_ParallelLinear):
    """This rank's output features of `layer`, which are rows of its weight. The input is whole.

    So is the output, unless `gather_output` is False. `sizes` lists each rank's count of features.
    """

    _dims: ClassVar = {"weight": -2, "bias": -1}

    def __init__(
        self,
        layer: QuantLinear,
        group: Group = None,
        *,
        sizes: Sequence[int] | None = None,
        gather_output: bool = True,
    ) -> None:
        super().__init__(layer, group, sizes)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and input.requires_grad:  # then that gradient is a shared sum
            dtype = _result_dtype(input)
            x, bias = Share.apply(_widened(input, dtype), self.group), _widened(self.bias, dtype)
            with _no_autocast(x):
                mode = for_widened(x, dtype, self.activations)
                y = linear(x, self.weight, bias, activations=mode).to(dtype)
        else:
            y = linear(input, self.weight, self.bias, activations=self.activations)
        return Gather.apply(y, self.sizes, self.rank, self.group) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """This rank's input features of `layer`, which are columns of its weight. The output is whole.

    So is the input, unless `input_is_parallel` is True. `sizes` lists each rank's count of
    features, in whole blocks.
    """

    _dims: ClassVar = {"weight": -1}

    def __init__(
        self,
        layer: QuantLinear,
        group: Group = None,
        *,
        sizes: Sequence[int] | None = None,
        input_is_parallel: bool = False,
    ) -> None:
        super().__init__(layer, group, sizes)
        self.input_is_parallel = input_is_parallel

    def forward(self, input: Tensor) -> Tensor:
        dtype = _result_dtype(input)
        width = self.sizes[self.rank] if self.input_is_parallel else sum(self.sizes)
        if input.shape[-1:] != (width,):
            raise ValueError(
                f"input must have shape (..., {width}) with "
                f"input_is_parallel={self.input_is_parallel}, got {tuple(input.shape)}"
            )
        if not self.input_is_parallel:
            input = Select.apply(input, self.sizes, self.rank, self.group)
        with _no_autocast(input):
            mode = for_widened(input, dtype, self.activations)
            share = linear(_widened(input, dtype), self.weight, activations=mode)
        y = Sum.apply(share, self.group)
        return (y if self.bias is None else y + _widened(self.bias, dtype)).to(dtype)


class ParallelExperts(ShardedModule, ExpertsModule):
    """This rank's experts of `experts`. It is called as they are, with every token on every rank.

    `sizes` lists each rank's count of experts.
    """

    _quantized = QuantExperts._quantized
    _dims: ClassVar = dict.fromkeys(_quantized, -3) | {"gate_up_bias": -2, "down_bias": -2}

    def __init__(
        self, experts: QuantExperts, group: Group = None, *, sizes: Sequence[int] | None = None
    ) -> None:
        _check_class(experts, "experts", QuantExperts, TransformersExperts)
        if experts.keep_on_cpu:
            raise ValueError("experts.keep_on_cpu must be False: sharded ones move with the model")
        super().__init__(experts, group, sizes)
        self.num_experts = experts.num_experts
        self.activation, self.alpha, self.limit = experts.activation, experts.alpha, experts.limit
        self._last_id = self.num_experts - (not isinstance(experts, TransformersExperts))

    def _check_weight(self, weight: QuantTensor, name: str) -> None:
        stack_shape(weight, name)

    def _own_ids(self, ids: Tensor) -> Tensor:
        """Another rank's expert is -1. An id that is no rank's stays, for every rank to refuse."""
        start, count = span(self.sizes, self.rank)
        others = torch.where((ids >= 0) & (ids <= self._last_id), -1, ids)
        return torch.where((ids >= start) & (ids < start + count), ids - start, others)

    def forward(self, x: Tensor, expert_ids: Tensor, router_weights: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids, router_weights: (tokens, top_k)."""
        dtype = _result_dtype(x)
        held: dict[str, Any] = self._parameters
        with _no_autocast(x):
            share = moe_ffn(
                Share.apply(_widened(x, dtype), self.group),
                (held["gate"], held["up"]) if held["gate_up"] is None else held["gate_up"],
                held["down"],
                self._own_ids(expert_ids),
                Share.apply(router_weights, self.group),
                activation=self.activation,
                activations=for_widened(x, dtype, self.activations),
                gate_up_bias=_widened(held["gate_up_bias"], dtype),
                down_bias=_widened(held["down_bias"], dtype),
                alpha=self.alpha,
                limit=self.limit,
            )
        return Sum.apply(share, self.group).to(dtype)
