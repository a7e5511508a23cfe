"""shard_: chooses how each quantized layer of a model is split, and splits it in place."""

from __future__ import annotations

import ctypes
import math
import sys
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from torchqkern._architectures import architecture_of
from torchqkern._architectures.layer import Attention
from torchqkern._formats import lookup
from torchqkern._weights.tensor import QuantTensor, finish
from torchqkern.distributed._agreement import SameTokens, check_same_model
from torchqkern.distributed._collectives import all_reduce, checked_group
from torchqkern.distributed._layers import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from torchqkern.distributed._module import ShardedModule
from torchqkern.distributed._split import even_sizes
from torchqkern.nn._convert import formats_of
from torchqkern.nn._hf_models import is_transformers
from torchqkern.nn._hf_saving import make_saveable
from torchqkern.nn._module import all_or_nothing, become
from torchqkern.nn.experts import QuantExperts, TransformersExperts
from torchqkern.nn.linear import QuantLinear

if TYPE_CHECKING:
    from torchqkern.distributed._collectives import Group


def _trim_heap() -> None:
    """glibc would keep the pages of the whole weights, as holes between the parts."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _sum_gradients(group: Group, norm: nn.Module, *_: object) -> None:
    """The norm of queries or keys is whole on each rank, but sees only that rank's heads."""
    for parameter in norm.parameters():
        hooks = (parameter._backward_hooks or {}).values()
        if parameter.is_inference() or any(getattr(h, "func", None) is all_reduce for h in hooks):
            continue
        trains = parameter.requires_grad  # it may be unfrozen later
        parameter.requires_grad_(True).register_hook(partial(all_reduce, group=group))
        parameter.requires_grad_(trains)


def _check_tokens(model: Any, group: Group) -> None:
    """From now on, in a transformers model that takes any."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    for module in embedding.modules() if isinstance(embedding, nn.Module) else ():
        hooks = module._forward_pre_hooks.values()
        if isinstance(module, nn.Embedding) and not any(isinstance(h, SameTokens) for h in hooks):
            module.register_forward_pre_hook(SameTokens(group))


class _Sharder:
    def __init__(self, model: nn.Module, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.count = group, group.rank(), group.size()
        self.holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        self.adapted = {m.base_layer for m in model.modules() if "parameter_name" in vars(m)}

    def obstacle(self, layer: Any) -> str | None:
        """Why this layer stays whole, if it does."""
        weights = [p for p in layer.parameters(recurse=False) if isinstance(p, QuantTensor)]
        if any(self.holders[id(p)] > 1 for p in layer.parameters(recurse=False)):
            return "tied to another module"
        if isinstance(layer, nn.Embedding):
            return "an embedding"
        is_known = type(layer) in (QuantLinear, QuantExperts, TransformersExperts)
        if not is_known or "forward" in vars(layer):
            return "it has a forward of its own"
        if layer in self.adapted:
            return "an adapter is added to its weight"
        if getattr(layer, "keep_on_cpu", False):
            return "kept on the CPU"
        if len(weights[0]) < self.count:
            return f"fewer {'rows' if weights[0].dim() == 2 else 'experts'} than ranks"
        return None

    def pair(self, block: Any, names: list[str], units: int) -> list[int] | None:
        """Splits the last layer's input as the others' outputs, for one all-reduce in all.

        Each layer's features make `units` equal runs that stay whole. Gives each rank's count of
        them, or None if the block cannot be split so.
        """
        layers = [getattr(block, name) for name in names]
        *columns, row = layers
        if any(type(m) is not QuantLinear or self.obstacle(m) for m in layers):
            return None
        width = row.in_features // units
        step = math.lcm(width, lookup(row.weight.format).block) // width
        shares = even_sizes(units, self.count, step)
        if not all(shares):
            return None
        for layer in columns:
            sizes = [share * layer.out_features // units for share in shares]
            become(layer, ColumnParallelLinear(layer, self.group, sizes=sizes, gather_output=False))
        sizes = [share * width for share in shares]
        become(row, RowParallelLinear(row, self.group, sizes=sizes, input_is_parallel=True))
        return shares

    def attention(self, block: Any, part: Attention) -> None:
        """A key head and its query heads stay together, so each rank caches only its own."""
        units = block.config.num_key_value_heads
        if shares := self.pair(block, [*part.projections, part.output], units):
            heads = shares[self.rank]
            block._own_heads = heads * block.num_key_value_groups, heads  # for optimize_
            for norm in filter(None, (part.query_norm, part.key_norm)):
                child = getattr(block, norm.module)
                _sum_gradients(self.group, child)
                # Loading with assign=True brings new parameters, which have no hooks.
                child.register_load_state_dict_post_hook(partial(_sum_gradients, self.group))

    def split(self, module: Any, part: Any) -> None:
        if isinstance(part, Attention):
            self.attention(module, part)
        elif part is not None:
            if type(down := getattr(module, part.down)) is QuantLinear:
                self.pair(module, [*part.projections, part.down], down.in_features)
        elif not self.obstacle(module):
            kind: Any = ColumnParallelLinear if isinstance(module, QuantLinear) else ParallelExperts
            become(module, kind(module, self.group))

    def split_all(self, model: nn.Module) -> None:
        """The model is right after each step, and a second call goes on where the first ended."""
        for module in filter(is_transformers, model.modules()):
            make_saveable(module)
            _check_tokens(module, self.group)
        for module in model.modules():  # a block comes before its layers
            known = architecture_of(module)
            part = known.sharded.get(type(module).__qualname__) if known else None
            if part is not None or isinstance(module, QuantLinear | QuantExperts):
                with all_or_nothing(module.modules()):
                    self.split(module, part)
                _trim_heap()

    def outcome(self, module: nn.Module) -> str | None:
        if isinstance(module, ColumnParallelLinear):
            return "column, gathered" if module.gather_output else "column"
        if isinstance(module, ShardedModule):
            return "row" if isinstance(module, RowParallelLinear) else "experts"
        if any(isinstance(p, QuantTensor) for p in module.parameters(recurse=False)):
            return f"whole: {self.obstacle(module)}"
        return None


def shard_(model: nn.Module, group: Group = None) -> dict[str, str]:
    """Leaves each rank of `group` its share of the quantized layers of `model`, in place.

    Every rank calls this with the same model, and from then on gives it the same input and gets
    the whole output. The result tells, by name, how each quantized layer is split.
    Ctrl-C takes effect before the first layer is split, or after the last.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    group = checked_group(group)
    sharder = _Sharder(model, group)
    check_same_model(model, group)
    if not formats_of(model):
        raise ValueError("model has no quantized weight; call torchqkern.quantize_ on it first")
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule) and module.group is not group:
            raise ValueError(f"{name or 'model'} is already sharded over another group")
    # Undoing it would need the whole weights, and would leave ranks that are done in disagreement.
    finish(partial(sharder.split_all, model))
    outcomes = {name: sharder.outcome(module) for name, module in model.named_modules()}
    return {name: outcome for name, outcome in outcomes.items() if outcome}
