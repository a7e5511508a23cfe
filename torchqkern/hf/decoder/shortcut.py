"""A decode step on the CPU with none of the model's forward: embedding, angles, one call, norm.

Its masks, decorators and loop take an eighth of a small model's step. The architecture says what
lies around the layers, and a step that the forward has just run must show that to be so.
"""

from typing import Any

import torch
from torch import Tensor

from torchqkern._architectures import architecture_of
from torchqkern.hf.decoder.queue import Call, Queue, Sequel

_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache", "use_cache", "return_dict"}
_INPUTS |= {"logits_to_keep"}  # which Gemma 4's decoder takes, and has no use for at one token
_ENDS = {"embed_tokens", "rotary_emb", "norm"}


def asks_for_no_more(options: dict[str, Any]) -> bool:
    """Whether a decoder that is called with these is to give its last hidden state alone."""
    return options.get("return_dict") is not False and all(
        value is None or value is False or key in _INPUTS for key, value in options.items()
    )


def takes(options: dict[str, Any]) -> bool:
    is_one_token = options["input_ids"].shape[1:] == (1,)
    return is_one_token and options.get("attention_mask") is None and asks_for_no_more(options)


class Shortcut:
    """For one model and cache. `call` had all the layers, and gave `output`."""

    def __init__(self, model: Any, call: Call, options: dict[str, Any], output: Any) -> None:
        self._model, self._architecture = model, architecture_of(model)
        self._layers = [(layer.entry, layer.pattern, layer.cached) for layer in call.layers]
        self._output_type = type(output)
        self._sequel: Sequel | None = None
        self.is_right = model._modules.keys() >= _ENDS and self._repeats(call, options, output)

    def _repeats(self, call: Call, options: dict[str, Any], output: Any) -> bool:
        x, angles = self._start(options, call.layers[0].cached.rows.length - 1)
        return (
            torch.equal(x, call.input)
            and all(
                all(map(torch.equal, layer.entry.fused.angles(own), layer.angles))
                and layer.pattern.visible is None
                for layer, own in zip(call.layers, angles, strict=False)
            )
            and output.keys() == {"last_hidden_state", "cache"}
            and torch.equal(self._model.norm(call.output), output.last_hidden_state)
        )

    def _start(self, options: dict[str, Any], length: int) -> tuple[Tensor, list[Any]]:
        """The first layer's input, and each layer's angles."""
        assert self._architecture is not None
        tokens, positions = options["input_ids"], options.get("position_ids")
        if positions is None:
            positions = tokens.new_full((1, 1), length)
        x = self._architecture.embed(self._model, tokens)
        return x, self._architecture.angles(self._model, x, positions)

    def __call__(self, options: dict[str, Any]) -> Any:
        """The decoder's output, or None for a cache that has been emptied."""
        cache = options["cache"]
        if not (length := self._layers[0][2].get_seq_length()):
            return None
        cache.get_mask_sizes(1, 0)  # which checks that the cache can go on
        x, angles = self._start(options, length)
        hidden = self._through_layers(x, angles)
        return self._output_type(last_hidden_state=self._model.norm(hidden), cache=cache)

    def _through_layers(self, x: Tensor, angles: list[Any]) -> Tensor:
        if self._sequel is not None and self._sequel.fits():
            return self._sequel.run(x, angles)
        self._sequel, queue = None, Queue()
        for (entry, pattern, cached), own in zip(self._layers, angles, strict=False):
            queue.add(entry, x, own, pattern, cached)
        if len(x) == 1:  # beams move their rows at each step, and it would hold the old ones
            self._sequel = queue.sequel()
        return queue.run(x)
