"""A layer whose attention has given way to another module. The rest of it is fused.

So is that module, if it is a recurrent one, in each call that its ops take.
"""

from typing import Any

from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from torchqkern.hf.decoder.composed import ComposedLayer, _called, _normalized, _product
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.native import NativeLayer, _after, _arguments
from torchqkern.hf.decoder.parts import Parts
from torchqkern.hf.decoder.reader import NotFused
from torchqkern.hf.decoder.recurrent import Recurrent


class MixerLayer(FusedLayer):
    recurrent: Any = None

    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        """x: (batch, length, hidden); `options` are the layer's other arguments."""
        raise NotImplementedError

    def read_recurrent(self) -> None:
        kind = self.kind.mixer
        assert kind is not None
        try:
            if isinstance(kind.what, str):
                raise NotFused(f"it is {kind.what}")
            self.recurrent = Recurrent(self, kind.what)
            self.output = self.recurrent.output
        except NotFused as error:
            self.notes.append(f"{kind.module} is called as a module, since {error}")

    def mixed(self, normed: Tensor, options: dict[str, Any]) -> Any:
        kind = self.kind.mixer
        assert kind is not None
        given = {name: value for name, value in options.items() if name not in kind.withheld}
        y = self.mixer(hidden_states=normed, **given)
        return y[0] if kind.gives_tuple else y


def _without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


class _Composed(MixerLayer, ComposedLayer):
    def prepare(self) -> None:
        self._check_norms(*self.norms)
        self.read_recurrent()
        if self.recurrent is not None:
            self._prepare_projections()
        self._prepare_feed()

    def _prepare_projections(self) -> None:
        """In pairs, since files often hold the last two, which are small, in floating point."""
        modules, order = self.recurrent.projections, self.recurrent.in_file_order
        self.pairs = []
        for first in range(0, len(modules), 2):
            pair, widths = modules[first : first + 2], self.recurrent.widths[first : first + 2]
            block = self._block("some projections before the recurrence", pair, _product, pair)
            self.pairs.append((block, widths))
        product = self.attempt("the projections after the recurrence", _product, [self.output])
        self.project = (
            _called([self.output], self.scale)
            if product is None
            else lambda _, y, *rest: product(order(y), *rest)
        )

    def _recurred(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        shape, norm, mask = x.shape[:2], self.norms[0], options.get("attention_mask")
        if mask is not None:
            x, norm = _without_padding(_normalized(x, norm), mask), None
        projected: list[Tensor] = []
        for block, widths in self.pairs:
            y = block(shape, x.flatten(0, 1), norm, None).unflatten(0, shape)
            projected += y.split(widths, -1)
        return self.recurrent(projected, options["cache"]).flatten(0, 1)  # type: ignore[no-any-return]

    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        shape, flat = x.shape[:2], x.flatten(0, 1)
        if self.recurrent is not None and self.recurrent.takes(x, options):
            y = self._recurred(x, options)
            flat = self._add(self.project, shape, y, (None, self.norms[1]), flat)
        else:
            y = self.mixed(_normalized(x, self.norms[0]), options).flatten(0, 1)
            flat = flat.add(_normalized(y, self.norms[1]), alpha=self.scale)
        return self._add(self.feed, shape, flat, self.norms[2:], flat).unflatten(0, shape)


class _Native(MixerLayer, NativeLayer):
    """The CPU's op for the feed-forward block begins with attention's output projection."""

    def prepare(self) -> None:
        self.lone_norms = [norm and _arguments(Parts.norm, norm) for norm in self.norms]
        self.read_recurrent()
        if self.recurrent is None:
            self.notes.append(f"on the CPU, so is {self.kind.feed_forward.module}")
        else:
            what = "the projections after the recurrence"
            self.after = self.attempt(what, lambda _: _arguments(self._after))

    def run_around(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        with _AutoDispatchBelowAutograd():
            y, recurrent = self._normalized(x, 0), self.recurrent
            if recurrent is None or not recurrent.takes(x, options):
                return self.finished(x, self.mixed(y, options))
            y = _without_padding(y, options.get("attention_mask"))
            y = recurrent([project(y) for project in recurrent.projections], options["cache"])
            if self.after is None:
                return self.finished(x, self.output(y))
            return _after(x, recurrent.in_file_order(y)[:, None], *self.after)  # type: ignore[no-any-return]


AROUND_A_MIXER: dict[type[FusedLayer], type[FusedLayer]] = {
    ComposedLayer: _Composed,
    NativeLayer: _Native,
}
