"""quantize_: quantizes the layers of a model in place."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchqkern._formats import lookup
from torchqkern._recipes.importance import Entry, Importance, vocabulary_of
from torchqkern._recipes.inputs import Experts, Inputs, checked
from torchqkern._recipes.layers import READ_WEIGHTS, layer_by_layer
from torchqkern._recipes.progress import progress
from torchqkern._recipes.roles import Role, choices_of, is_experts, roles_of, shape_of
from torchqkern._weights.mixes import MIXES, main_format, recipe_name
from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern._weights.weighted import Moments, quantize_weighted
from torchqkern.nn._convert import (
    MIX,
    Commit,
    Conversion,
    Filter,
    Slot,
    check_encoders,
    formats_of,
    parameter_bytes,
)
from torchqkern.nn._hf_models import models_around, models_in
from torchqkern.nn._hf_saving import make_saveable
from torchqkern.nn._module import all_or_nothing
from torchqkern.nn._report import QuantizeReport


def plan(
    model: nn.Module, format: str, filter: Filter | None, head: str | None, owners: list[nn.Module]
) -> Conversion:
    """For a format or a mix."""
    format = recipe_name(format)
    check_encoders(main_format(format), head)
    choices = choices_of(format, model, roles_of(model)) if format in MIXES else None
    return Conversion(model, main_format(format), filter, head, owners, choices)


def _entries(
    importance: Importance, slots: list[Slot], roles: dict[Slot, Role]
) -> dict[Slot, Entry]:
    """llama-imatrix leaves out the head unless it is asked, and an embedding has no inputs."""
    slots = [slot for slot in slots if not isinstance(slot[0], nn.Embedding)]
    found = {slot: importance.entry_for(slot, roles[slot]) for slot in slots}
    needed = [slot for slot in slots if roles[slot].place[1] != "output"]
    missing = [str(roles[slot].names[0]) for slot in needed if found[slot] is None]
    if missing and len(missing) == len(needed):
        raise ValueError(f"importance is of another model: it lacks all weights, as {missing[0]}")
    if missing:
        warnings.warn(
            f"importance lacks {len(missing)} of the {len(needed)} weights, as {missing[0]}",
            stacklevel=4,
        )
    return {slot: entry for slot, entry in found.items() if entry is not None}


class _Encoder:
    """Quantizes each weight with the most that is known of its inputs."""

    def __init__(
        self, model: nn.Module, conversion: Conversion, importance: Importance | None, is_mix: bool
    ) -> None:
        self.roles = roles_of(model) if is_mix or importance is not None else {}
        self.is_mix = is_mix
        self.reorderings: list[Commit] = []  # once the modules have their weights
        self.entries = _entries(importance, conversion.slots, self.roles) if importance else {}
        self.inputs = Inputs(is_whole=True)
        self.experts: Experts | None = None

    def _moments(self, slot: Slot, matrix: int) -> Moments | None:
        module, key = slot
        if self.experts is not None and (moments := self.experts.moments(key, matrix)):
            return moments
        if (moments := self.inputs.linears.get(module)) is not None:
            checked(moments.sums)
            return moments
        entry = self.entries.get(slot)
        if entry is None or not entry.counts[matrix]:
            return None
        return Moments(entry.sums[matrix], float(entry.counts[matrix]))

    def _tiled(self, slot: Slot, weight: Tensor, format: str, order: Any) -> QuantTensor:
        """With its columns as a GGUF file has them, since that cannot be undone on blocks."""
        if (moments := self._moments(slot, 0)) is not None:
            sums = order.to_gguf(moments.sums.view(-1, weight.shape[-1]))
            moments = Moments(order.to_gguf(sums.T) if len(sums) > 1 else sums[0], moments.tokens)
        self.reorderings.append(partial(_order_columns, slot[0], order.tiles))
        return quantize_weighted(order.to_gguf(weight), format, lambda _: moments)

    def encoder_for(self, module: nn.Module) -> Callable[[str, Tensor, str], QuantTensor]:
        self.experts = self.inputs.experts(module) if is_experts(module) else None
        return partial(self._encode, module)

    def _encode(self, module: nn.Module, key: str, weight: Tensor, format: str) -> QuantTensor:
        slot = module, key
        order = self.roles[slot].columns if self.is_mix else None
        if order is not None and not order.keeps(lookup(format).block, weight.shape[-1]):
            return self._tiled(slot, weight, format, order)
        if slot in self.entries or module in self.inputs.linears or self.experts is not None:
            return quantize_weighted(weight, format, partial(self._moments, slot))
        return quantize(weight, format)


def _order_columns(module: Any, tiles: tuple[int, int]) -> None:
    module._order_columns(tiles)


def _encode_all(
    model: nn.Module, conversion: Conversion, importance: Importance | None, is_mix: bool
) -> None:
    encoder = _Encoder(model, conversion, importance, is_mix)
    batches = importance.batches if importance and conversion.jobs else ()
    if (most := max((int(ids.max()) for ids in batches), default=0)) >= vocabulary_of(model):
        raise ValueError(f"importance is of another model: its text has the token {most:,}")
    sizes = dict.fromkeys(conversion.jobs, 0)
    for slot in conversion.slots:
        sizes[slot[0]] += math.prod(shape_of(slot))

    def observe(module: nn.Module, arguments: list[Any]) -> None:
        if not isinstance(module, nn.Embedding):
            encoder.inputs(module, arguments)

    is_lazy = any(READ_WEIGHTS in vars(module) for module in model.modules())
    groups = layer_by_layer(model, sizes, batches, observe) if batches or is_lazy else [list(sizes)]
    with progress("Quantizing", sum(sizes.values())) as count:
        for group in groups:
            for module in group:
                conversion.encode(module, encoder.encoder_for(module))
                count(sizes[module])
            encoder.experts = None
            encoder.inputs.clear()
    conversion.commits += encoder.reorderings


def quantize_(
    model: nn.Module,
    format: str,
    filter: Filter | None = None,
    *,
    importance: Importance | None = None,
    head: str | None = None,
) -> QuantizeReport:
    """Quantizes the Linear layers and MoE experts of `model` in place.

    `format` may be one of llama.cpp's mixes, such as "q4_k_m", which takes the embedding too.
    `filter(module, name)` may leave a layer out by returning False. With `importance`, the errors
    go where they change the layers' outputs least. `head` is the format of a transformers model's
    output head: by default q6_k or q8_0, unless `format` is finer. A weight that its format does
    not fit takes the nearest format that does, or stays in floating point; the report tells which.
    If anything fails, or is interrupted, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if filter is not None and not callable(filter):
        raise TypeError(
            f"filter must be a function (module, name) -> bool or None, got {type(filter).__name__}"
        )
    if not isinstance(importance, Importance | None):
        raise TypeError(
            "importance must be None, or from Importance.measure or Importance.load; got "
            f"{type(importance).__name__}"
        )
    format, before = recipe_name(format), parameter_bytes(model)
    owners = models_around(model) + models_in(model)
    conversion = plan(model, format, filter, head, owners)
    _encode_all(model, conversion, importance, format in MIXES)
    with all_or_nothing([*model.modules(), *owners]):
        for commit in conversion.commits:
            commit()
        make_saveable(*(owner for owner in owners if formats_of(owner)))
        if format in MIXES and conversion.jobs:
            vars(model)[MIX] = format
        return QuantizeReport(tuple(conversion.layers), before, parameter_bytes(model))
