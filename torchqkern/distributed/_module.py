"""What the sharded layers share: their place among the ranks, and a state dict that tells it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from torch import Tensor, nn

from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.distributed._collectives import checked_group
from torchqkern.distributed._split import checked_sizes, narrow, span
from torchqkern.nn._module import QuantModule

if TYPE_CHECKING:
    from torchqkern.distributed._collectives import Group


class ShardedModule(QuantModule):
    """One rank's part of a quantized layer. `sizes` has every rank's share of what is split."""

    # The parameters that are split, and along which dimension; the others are whole on each rank.
    _dims: ClassVar[dict[str, int]]

    def __init__(self, whole: QuantModule, group: Group, sizes: Sequence[int] | None) -> None:
        super().__init__()
        self.group = checked_group(group)
        self.rank, count = self.group.rank(), self.group.size()
        if sizes is not None and (not isinstance(sizes, Sequence) or len(sizes) != count):
            raise ValueError(f"sizes must list a size for each of {count} ranks, got {sizes!r}")
        last = self._quantized[-1]
        parts = count if sizes is None else sizes
        self.sizes = tuple(checked_sizes(getattr(whole, last), self._dims[last], parts, "sizes"))
        for name, value in whole._parameters.items():
            if value is not None:
                value = nn.Parameter(self._own_part(name, value.detach()), value.requires_grad)
            self.register_parameter(name, value)
        self.activations = whole.activations
        self.train(whole.training)

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        if name not in self._dims:
            return whole.clone()
        where = self._dims[name], *span(self.sizes, self.rank)
        return (
            narrow(whole, *where)
            if isinstance(whole, QuantTensor)
            else whole.narrow(*where).clone()
        )

    def _range(self) -> str:
        start, length = span(self.sizes, self.rank)
        return f"{start}:{start + length}/{sum(self.sizes)}"

    def _split_parameters(self) -> dict[str, Any]:
        return {name: p for name in self._dims if (p := self._parameters[name]) is not None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A part is `weight@0:256/512`, so that nothing takes it for the whole or another part."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._split_parameters():
            destination[f"{prefix}{name}@{self._range()}"] = destination.pop(prefix + name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Takes this rank's own part, or cuts it from the whole."""
        for name, held in self._split_parameters().items():
            key = prefix + name
            if f"{key}@{self._range()}" in state_dict:
                state_dict[key] = state_dict.pop(f"{key}@{self._range()}")
            elif key in state_dict:
                state_dict[key] = self._own_part(name, self._as_whole(key, state_dict[key], held))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _as_whole(self, key: str, value: Tensor, held: Tensor) -> Tensor:
        shape = list(held.shape)
        shape[self._dims[key.rpartition(".")[2]]] = sum(self.sizes)
        if list(value.shape) != shape:
            raise ValueError(f"{key} must have shape {tuple(shape)}, got {tuple(value.shape)}")
        if isinstance(held, QuantTensor) and not isinstance(value, QuantTensor):
            return quantize(value, held.format)  # before the cut: an FPx scale is its whole row's
        return value

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} is one rank's part of a layer, and cannot be pickled or "
            "copied: save each rank's state_dict(), or the model before it is sharded"
        )

    def extra_repr(self) -> str:
        held = self._split_parameters().items()
        weights = [f"{n}={w.format}{list(w.shape)}" for n, w in held if n in self._quantized]
        return ", ".join([*weights, f"shard={self._range()}"])
