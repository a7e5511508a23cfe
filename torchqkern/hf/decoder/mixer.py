"""A layer whose attention has given way to a module that no op computes: the rest is fused."""

from typing import Any

from torch import Tensor

from torchqkern.hf.decoder.composed import ComposedLayer, _normalized
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.native import NativeLayer, _arguments
from torchqkern.hf.decoder.parts import Parts


class MixerLayer(FusedLayer):
    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        """x: (batch, length, hidden); `options` are the layer's other arguments."""
        raise NotImplementedError

    def mixed(self, normed: Tensor, options: dict[str, Any]) -> Any:
        kind = self.kind.mixer
        assert kind is not None
        given = {name: value for name, value in options.items() if name not in kind.withheld}
        y = self.mixer(hidden_states=normed, **given)
        return y[0] if kind.gives_tuple else y


class _Composed(MixerLayer, ComposedLayer):
    def prepare(self) -> None:
        self._check_norms(*self.norms)
        self._prepare_feed()

    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        shape, x = x.shape[:2], x.flatten(0, 1)
        y = self.mixed(_normalized(x, self.norms[0]).unflatten(0, shape), options).flatten(0, 1)
        x = x.add(_normalized(y, self.norms[1]), alpha=self.scale)
        return self._add(self.feed, shape, x, self.norms[2:], x).unflatten(0, shape)


class _Native(MixerLayer, NativeLayer):
    """The CPU's op for the feed-forward block begins with attention's output projection."""

    def prepare(self) -> None:
        self.lone_norms = [norm and _arguments(Parts.norm, norm) for norm in self.norms]
        self.notes.append(f"on the CPU, so is {self.kind.feed_forward.module}")

    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        y = self.mixed(self._normalized(x, 0), options)
        x = x.add(self._normalized(y, 1), alpha=self.scale)
        return x.add(self._normalized(self.call_block(self._normalized(x, 2)), 3), alpha=self.scale)


AROUND_A_MIXER: dict[type[FusedLayer], type[FusedLayer]] = {
    ComposedLayer: _Composed,
    NativeLayer: _Native,
}
